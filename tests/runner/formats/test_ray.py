import os
import subprocess

import pytest
import yaml

from infra.model.config import StackConfig
from runner import import_file
from tests.runner.formats.files import OWN, noted

PROVIDER = "provider: {type: aws, region: us-west-2}\n"


def cluster(head=None, workers=None, config=None, **keys):
    """A head and one type of worker, with `config` in the workers' `node_config`."""
    types = {
        "h": {"node_config": {"InstanceType": "m5.large"}, **(head or {})},
        "w": {"node_config": {"InstanceType": "c5.large", **(config or {})}, **(workers or {})},
    }
    return PROVIDER + yaml.safe_dump({"head_node_type": "h", "available_node_types": types, **keys})


def sizes(imported):
    pools = imported.config["pools"]
    return {name: (p["min_nodes"], p["nodes"], p["max_nodes"]) for name, p in pools.items()}


def test_a_cpu_head_with_two_gpu_workers_is_three_machines():
    imported = import_file(OWN / "ray.yaml")
    assert sizes(imported) == {"driver": (1, 1, 1), "trainers": (2, 2, 2)}
    config = StackConfig.parse(imported.config, "test")
    assert (imported.stack, imported.region, config.head) == ("vision", "us-west-2", "driver")
    assert config.zones == ["us-west-2b", "us-west-2a"]
    assert config.job_defaults.launcher == "ray"
    pool = config.pools["trainers"]
    assert (pool.instance_type, pool.disk.gb, pool.idle_timeout) == (["g6.xlarge"], 300, 600)


def test_the_old_form():
    imported = import_file(OWN / "ray-old.yaml")
    assert sizes(imported) == {"head": (1, 1, 1), "workers": (1, 3, 6)}
    workers = imported.config["pools"]["workers"]
    assert (workers["market"], workers["max_price"]) == ("spot", 0.25)
    assert workers["boot"] == ["su - ubuntu -c 'sudo usermod -aG docker $USER'"]
    assert imported.config["tags"] == {"team": "vision"}
    assert imported.config["job_defaults"] == {
        "launcher": "ray",
        "container": {"image": "rayproject/ray:2.9.0", "args": ["--ulimit", "nofile=4096:4096"]},
        "files": {"~/data": "./data"},
    }


def test_a_bare_file_gets_rays_defaults(importing):
    imported = importing(PROVIDER)
    assert sizes(imported) == {"ray-head-default": (1, 1, 1), "ray-worker-default": (0, 0, 2)}
    head, workers = imported.config["pools"].values()
    assert (head["instance_type"], head["disk"]) == ("m5.large", {"gb": 256})
    assert (workers["market"], workers["idle_timeout"]) == ("spot", "5m")
    assert imported.config["ssh"] == {"user": "ubuntu"}
    assert "pip install 'ray[default]'" in imported.config["job_defaults"]["setup"][-1]
    assert noted(imported, "cache_stopped_nodes", "terminates")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (cluster(max_workers=9), {"h": (1, 1, 1), "w": (0, 0, 9)}),
        (cluster({"min_workers": 1, "max_workers": 2}), {"h": (2, 2, 3), "w": (0, 0, 1)}),
        (cluster(None, {"min_workers": 5, "max_workers": 2}), {"h": (1, 1, 1), "w": (2, 2, 2)}),
        (cluster(None, {"max_workers": 50}, max_workers=3), {"h": (1, 1, 1), "w": (0, 0, 3)}),
        (cluster(min_workers=2, head_node={}), {"h": (1, 1, 1), "w": (0, 0, 2)}),
        (cluster(max_workers=0), {"h": (1, 1, 1)}),
    ],
)
def test_bounds_are_rays_with_the_head_counted_once(importing, text, expected):
    assert sizes(importing(text)) == expected


@pytest.mark.parametrize("limit", [10_001, 999_999, 2**63 - 1])
def test_a_number_that_means_no_limit_is_lowered_to_ours(importing, limit):
    imported = importing(cluster({"max_workers": limit}, max_workers=limit))
    assert sizes(imported) == {"h": (1, 1, 10_000), "w": (0, 0, 10_000)}
    assert noted(imported, "h.max_workers", "at most 10,000 nodes")
    old_form = importing(f"{PROVIDER}max_workers: {limit}\nhead_node: {{InstanceType: m5.large}}")
    assert sizes(old_form)["workers"] == (0, 0, 10_000)
    assert noted(old_form, "max_workers", "at most 10,000 nodes")


def test_a_limit_over_several_pools_is_noted(importing):
    assert noted(importing(cluster({"max_workers": 2})), "max_workers", "4 workers together")


def test_launch_arguments_become_keys(importing):
    interfaces = [
        {"DeviceIndex": 1, "InterfaceType": "efa", "SubnetId": "subnet-0b7c9e21"},
        {"DeviceIndex": 0, "SubnetId": "subnet-0a1b2c3d", "Groups": ["sg-0a1b2c3d"]},
    ]
    disks = [
        {"DeviceName": "/dev/sdf", "Ebs": {"VolumeSize": 4000}},
        {"DeviceName": "/dev/xvda", "Ebs": {"VolumeSize": 90, "VolumeType": "gp2", "Iops": 300}},
    ]
    arguments = {
        "ImageId": "ami-0a1b2c3d",
        "NetworkInterfaces": interfaces,
        "BlockDeviceMappings": disks,
        "Placement": {"GroupName": "tight", "AvailabilityZone": "us-west-2c"},
        "IamInstanceProfile": {"Name": "trainer"},
        "CapacityReservationSpecification": {
            "CapacityReservationTarget": {"CapacityReservationId": "cr-0a1b2c3d"}
        },
    }
    imported = importing(cluster(config=arguments))
    wanted = {
        "image": "ami-0a1b2c3d",
        "efa": True,
        "placement": "tight",
        "reservation": "cr-0a1b2c3d",
        "zones": ["us-west-2c"],
        "subnet_ids": ["subnet-0a1b2c3d"],
        "disk": {"gb": 90, "type": "gp2"},
    }
    assert {key: imported.config["pools"]["w"][key] for key in wanted} == wanted
    assert imported.config["network"] == {"security_group_ids": ["sg-0a1b2c3d"]}
    assert imported.config["iam"] == {"instance_profile": "trainer"}
    assert noted(imported, "BlockDeviceMappings[0]", "one disk")
    assert noted(imported, "Ebs.Iops", "left out")


def test_names_that_come_out_alike_stay_apart(importing):
    names = ["a.b", "a-b", "A.B", "1gpu"]
    types = {name: {"node_config": {"InstanceType": "m5.large"}} for name in names}
    keys = {"head_node_type": "a.b", "available_node_types": types}
    imported = importing(PROVIDER + yaml.safe_dump(keys, sort_keys=False))
    assert list(imported.config["pools"]) == ["a-b", "a-b-2", "A-B-3", "pool-1gpu"]


@pytest.mark.parametrize(("node", "last"), [("h-0a1b", "head"), ("w-0a1b", "own")])
def test_setup_runs_as_it_would_under_ray(importing, tmp_path, node, last):
    shared = [
        "cd / && export LEAK=1",
        "false; echo one$LEAK > steps # a comment",
        "cat >> steps <<END\ntwo\nEND",
        "false | true",
        "echo 'false; true' > lenient",
        "source ./lenient",
        "true && . ./lenient",
        "exit",
    ]
    text = cluster(
        workers={"worker_setup_commands": ["echo own >> steps"]},
        setup_commands=shared,
        head_setup_commands=["echo head >> steps"],
        worker_setup_commands=["echo overridden >> steps"],
    )
    setup = StackConfig.parse(importing(text).config, "test").job_defaults.setup
    assert not (tmp_path / "steps").exists()
    env = {"HOME": str(tmp_path), "MUSTER_NODE": node, "PATH": os.defpath}
    subprocess.run(["bash", "-e", "-o", "pipefail", "-c", setup], env=env, check=True)
    assert (tmp_path / "steps").read_text().split() == ["one", "two", last]


def test_a_command_that_fails_halfway_fails_setup(importing, tmp_path):
    imported = importing(cluster(setup_commands=["false && true", "true"]))
    script = "\n".join(imported.config["job_defaults"]["setup"])
    assert subprocess.run(["bash", "-ec", script], env={"HOME": str(tmp_path)}).returncode == 1


@pytest.mark.parametrize("value", ["<YOUR AMI>", "ami-xxxxxxxx", "TODO", "ami-000000"])
def test_a_placeholder_is_imported_with_a_note(importing, value):
    imported = importing(cluster(config={"ImageId": value}))
    assert imported.config["pools"]["w"]["image"] == "dlami-pytorch"
    assert noted(imported, "ImageId", "placeholder")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("cluster_name: a\nprovider:\n  type: azure\n", "line 3: provider.type is 'azure'"),
        (PROVIDER + "max_workers: {{ n }}\n", "line 2: this is an unrendered template"),
        (PROVIDER + "{% if big %}\nmax_workers: 9\n", "line 2: this is an unrendered template"),
        (PROVIDER + "max_workers: ${N}\n", "line 2: max_workers is still a blank"),
        (PROVIDER + "setup_commands: ['pip install a=={{v}}']\n", "unrendered template"),
        (PROVIDER + "head_node:\n  InstanceType: { type }\n", "line 3: head_node.InstanceType is"),
        (PROVIDER + "max_workers: -1\n", "line 2: max_workers should be a number"),
        (PROVIDER + "max_workers: 1\nMax_Workers: 2\n", "line 3: Max_Workers is already set"),
        (cluster(None, {"min_workers": 3}), "is 2 by default, but min_workers add up to 3"),
        (cluster(head_node_type="hh"), "Did you mean 'h'?"),
        (cluster(config={"InstanceType": None}), "w.node_config.InstanceType is missing"),
        (cluster(config={"ImageId": "ubuntu 22"}), "should be an id like ami-"),
    ],
)
def test_refusals_give_the_cause_and_line(refusal, text, said):
    assert said in refusal(text)


def test_a_commands_own_braces_are_no_template(importing):
    command = "docker ps --format '{{.ID}} {{json .Names}}' ${HOME}"
    assert command in importing(cluster(setup_commands=[command])).config["job_defaults"]["setup"]
