import json
import re
import typing
from pathlib import Path

import pytest

from tests import rig
from tests.rig import processes, wait_for
from tests.rig.addresses import is_loopback_url
from tests.rig.paths import ROOT, terraform_provider
from tests.rig.sshd import write_key

pytestmark = pytest.mark.slow
PROGRAM = Path(__file__).with_name("bridge_program.py")
# In pulumi-aws's SDK, but newer than the Terraform provider that we install.
NEWER = {"blockedEncryptionTypes", "enaQueueCount", "instanceLifecyclePolicy", "odbNetworkArn"}

bridge_only = pytest.mark.skipif(
    not terraform_provider(), reason="pulumi-aws's own plugin is in use"
)


@pytest.fixture(scope="module")
def cloud():
    with rig.SimulatedEC2() as made:
        yield made
        assert made.faults == []


def new_project(cloud, program):
    project = rig.Project(cloud)
    runtime = {"name": "python", "options": {"virtualenv": ".venv"}}
    (project.root / "Pulumi.yaml").write_text(json.dumps({"name": "muster", "runtime": runtime}))
    (project.root / "__main__.py").write_text(program)
    project.configure("t", {"public_key": write_key(project.folder / "key")})
    return project


def test_the_life_cycle_of_every_kind_of_resource(cloud):
    with new_project(cloud, PROGRAM.read_text()) as project:
        project.pulumi("up", "--yes")
        outputs = project.outputs("t")
        assert re.fullmatch("plain-[0-9a-f]{7}", outputs["group"])
        assert outputs["secret"] == "hidden-value"
        assert "hidden-value" not in project.pulumi("stack", "export").stdout
        assert outputs["gateway"] in [node.public_address for node in cloud.nodes()]
        project.refresh("t", "--expect-no-changes")
        project.up("t", "--expect-no-changes")

        scaling = cloud.client("autoscaling")
        scaling.set_desired_capacity(AutoScalingGroupName=outputs["group"], DesiredCapacity=3)
        before = [node.id for node in cloud.nodes()]
        assert len(before) == 6
        project.refresh("t")
        project.configure("t", {"purpose": "second"})
        project.up("t")
        assert [node.id for node in cloud.nodes()] == before
        project.refresh("t", "--expect-no-changes")

        assert [firing.error for firing in cloud.fire_schedules()] == [None]
        assert len(cloud.nodes()) == 3
        project.destroy("t")
        assert cloud.leftovers() == ["parameter kept"]
        assert project.processes() == []
    cloud.set_baseline()


STARVED_GROUP = """
import pulumi_aws as aws
image = aws.ec2.get_ami(most_recent=True, owners=["099720109477"], name_regex="24.04-amd64")
vpc = aws.ec2.Vpc("vpc", cidr_block="127.9.0.0/16")
subnet = aws.ec2.Subnet(
    "subnet", vpc_id=vpc.id, cidr_block="127.9.1.0/24", availability_zone="us-west-2a"
)
template = aws.ec2.LaunchTemplate("template", image_id=image.id, instance_type="c5.large")
aws.autoscaling.Group(
    "group", min_size=2, max_size=2, vpc_zone_identifiers=[subnet.id],
    launch_template={"id": template.id}
)
"""


def test_destroy_finds_a_half_made_group(cloud):
    cloud.set_capacity(1, instance_type="c5.large")
    with new_project(cloud, STARVED_GROUP) as project:
        assert "do not have sufficient c5.large" in project.up("t", check=False).stdout
        assert len(cloud.nodes()) == 1
        project.destroy("t")
    assert cloud.leftovers() == []


@bridge_only
def test_an_endpoint_off_loopback_is_refused(cloud):
    import grpc
    from pulumi.runtime.proto import provider_pb2, provider_pb2_grpc

    with rig.Project(cloud) as project:
        # No keys, so that nothing could be sent even if the refusal were missing.
        env = {"AWS_ENDPOINT_URL": None, "AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
        port = project.spawn("pulumi-resource-aws", env=env).stdout.readline().strip()
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            stub = provider_pb2_grpc.ResourceProviderStub(channel)
            with pytest.raises(grpc.RpcError, match="only talks to loopback"):
                stub.Configure(provider_pb2.ConfigureRequest())


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://127.0.0.1:1", True),
        ("http://127.0.0.1.invalid", False),
        ("http://192.0.2.1", False),
    ],
)
def test_only_a_literal_loopback_address_counts(url, expected):
    assert is_loopback_url(url) is expected


@bridge_only
def test_the_plugin_ends_with_a_killed_cli(cloud):
    with rig.Project(cloud) as project:
        parent = project.spawn("sh", "-c", "pulumi-resource-aws; true")
        assert parent.stdout.readline().strip().isdigit()
        (plugin,) = processes.descendants(parent.pid)
        parent.kill()
        wait_for(lambda: not processes.is_alive(plugin.pid), "the plugin to end")


def sdk_classes(annotation):
    if hasattr(annotation, "_pulumi_output_type"):
        return [annotation]
    return [each for inner in typing.get_args(annotation) for each in sdk_classes(inner)]


def mismatches(properties, kind, path):
    """A wrong output name or shape reads silently as None, so compare them all with the SDK's."""
    from pulumi import _types

    fields = {key: kind.fields[name] for name, key in kind.pulumi_names.items()}
    for key, annotation in properties.items():
        if key not in fields:
            yield from [] if key in NEWER | {"urn"} else [f"{path}.{key} is missing"]
            continue
        field = fields[key]
        is_list = field.type.kind in ("list", "set") and not field.at_most_one
        if is_list != ("Sequence" in str(annotation).partition("Mapping")[0]):
            yield f"{path}.{key} has the wrong shape"
        for nested in sdk_classes(annotation):
            inner = field.type.element or field.type
            yield from mismatches(_types.output_type_types(nested), inner, f"{path}.{key}")


@bridge_only
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_property_names_match_the_sdk(tmp_path):
    import pulumi_aws
    from pulumi import _types

    from tests.rig.bridge.terraform import load_catalogue

    catalogue = load_catalogue(tmp_path)
    sources = "".join(path.read_text() for path in [PROGRAM, *(ROOT / "infra").rglob("*.py")])
    used = set(re.findall(r"\baws\.(\w+)\.([A-Z]\w+)(?<!Args)\(", sources))
    assert len(used) > 20
    found = []
    for module, name in sorted(used):
        _, kind = catalogue.find(f"aws:{module}/{name}:{name}")
        resource = getattr(getattr(pulumi_aws, module), name)
        found += mismatches(_types.resource_types(resource), kind, name)
    assert found == []


@bridge_only
def test_the_next_command_works_after_an_update_is_killed(cloud):
    cloud.reset()
    cloud.set_capacity(0)
    waiting = STARVED_GROUP.replace("min_size", "ignore_failed_scaling_activities=True, min_size")
    with new_project(cloud, waiting) as project:
        cli = project.spawn_pulumi("up", "--yes", "--skip-preview")
        wait_for(lambda: any("auto-scaling-group" in each for each in cloud.leftovers()))
        plugins = [each for each in project.processes() if "shim.py" in each.command]
        assert plugins
        cli.kill()
        wait_for(lambda: not any(processes.is_alive(each.pid) for each in plugins))
        project.pulumi("cancel", "--yes")
        project.destroy("t")
    # Pulumi never learnt the group's id, so it stays, as it would on AWS.
    assert [each.split()[0] for each in cloud.leftovers()] == ["auto-scaling-group"]
