"""The real Pulumi, with its state in S3 and its key in KMS, when their replies break off."""

import asyncio
import itertools

import pytest

from runner import Cluster, ClusterError
from runner.progress import Progress
from runner.pulumi_cli import operations
from runner.pulumi_cli import project as cli
from runner.pulumi_cli.operations import StackState
from runner.pulumi_cli.project import PulumiProject

_buckets = (f"state-{number}" for number in itertools.count())


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    for module in (cli, operations):
        monkeypatch.setattr(module, "RETRY_PAUSES", (0, 0))


@pytest.fixture
def key(cloud, cloud_project, monkeypatch):
    """The secrets provider, in a project that this process has entered."""
    bucket, where = next(_buckets), f"?region={cloud.region}&awssdk=v2"
    placement = {"LocationConstraint": cloud.region}
    cloud.client("s3").create_bucket(Bucket=bucket, CreateBucketConfiguration=placement)
    # Pulumi's own S3 and KMS clients must not get past this machine if they ignore the endpoint.
    cloud_project.env |= dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], "http://127.0.0.1:9")
    cloud_project.env |= {"NO_PROXY": "127.0.0.1", "PULUMI_BACKEND_URL": f"s3://{bucket}{where}"}
    cloud_project.activate(monkeypatch)
    return f"awskms://{cloud.client('kms').create_key()['KeyMetadata']['KeyId']}{where}"


@pytest.mark.slow
def test_a_stack_is_made_read_and_destroyed_through_lost_replies(cloud, cloud_project, key):
    project = PulumiProject()

    def despite(action, work):
        cloud.cut_replies(action, 2)
        result = work()
        assert cloud.cuts[action] == 0
        return result

    despite("kms:Encrypt", lambda: project.create_stack("local", key))
    despite(
        "kms:Decrypt", lambda: asyncio.run(operations.operate(project, "local", Progress(), "up"))
    )
    assert StackState.read(project, "local").deployment["secrets_providers"]["state"]["url"] == key
    for action in ("kms:Decrypt", "s3:GetObject"):
        assert despite(action, lambda: project.outputs("local"))["cluster"]["stack"] == "local"
    assert cloud_project.processes() != []
    despite("kms:Decrypt", lambda: Cluster.down("local"))
    assert cloud_project.processes() == []


@pytest.mark.slow
def test_a_stack_that_never_gets_its_key_is_not_left_half_made(cloud, key):
    cloud.cut_replies("kms:Encrypt", 99)
    with pytest.raises(ClusterError, match=r"(?s)KMS: Encrypt.*connection dropped"):
        PulumiProject().create_stack("local", key)
    assert len(cloud.calls("kms:Encrypt")) == 3
    assert StackState.find(PulumiProject(), "local") is None


@pytest.mark.slow
def test_a_stack_that_is_refused_its_key_is_not_left_half_made(cloud, key):
    cloud.fail("kms:Encrypt", "AccessDeniedException")
    with pytest.raises(ClusterError, match="AccessDenied"):
        PulumiProject().create_stack("local", key)
    assert len(cloud.calls("kms:Encrypt")) == 1
    assert StackState.find(PulumiProject(), "local") is None


@pytest.mark.slow
def test_a_stack_that_was_there_already_is_kept(key):
    PulumiProject().create_stack("local", key)
    with pytest.raises(ClusterError, match="already exists"):
        PulumiProject().create_stack("local", key)
    assert StackState.find(PulumiProject(), "local") is not None


CLOSED = "error: read tcp 127.0.0.1:1->127.0.0.1:2: use of closed network connection"


@pytest.mark.parametrize(
    ("said", "tries"),
    [
        (CLOSED, 3),
        ("error: read tcp 127.0.0.1:1->127.0.0.1:2: read: connection reset by peer", 3),
        ("error: could not unmarshal the checkpoint: unexpected EOF", 1),
        ("error: creating EC2 VPC: VpcLimitExceeded", 1),
        # The lost reply may be to a call that made a machine, which a second run would make again.
        (f" +  aws:ec2:Instance gateway creating (0s)\n{CLOSED}", 1),
    ],
)
def test_only_a_drop_before_any_step_is_tried_again(tmp_path, monkeypatch, said, tries):
    (tmp_path / "Pulumi.yaml").touch()
    (tmp_path / "said").write_text(said)
    (tmp_path / "pulumi").write_text("#!/bin/sh\necho try >>tries\ncat said\nexit 255\n")
    (tmp_path / "pulumi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with pytest.raises(ClusterError, match=said.rpartition(": ")[2]):
        asyncio.run(operations.operate(PulumiProject(tmp_path), "dev", Progress(), "up"))
    assert (tmp_path / "tries").read_text().count("try") == tries


@pytest.mark.parametrize("stream", [1, 2], ids=["before 3.194", "from 3.194"])
def test_a_half_made_stack_is_removed_wherever_pulumi_announces_it(tmp_path, monkeypatch, stream):
    (tmp_path / "Pulumi.yaml").touch()
    (tmp_path / "pulumi").write_text(
        '#!/bin/sh\necho "$*" >>calls\n[ "$4" = init ] || exit 0\n'
        f'echo "Created stack \'dev\'" >&{stream}\necho "error: no key" >&2\nexit 255\n'
    )
    (tmp_path / "pulumi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with pytest.raises(ClusterError, match="no key"):
        PulumiProject(tmp_path).create_stack("dev")
    assert "stack rm --yes --preserve-config --stack=dev" in (tmp_path / "calls").read_text()
