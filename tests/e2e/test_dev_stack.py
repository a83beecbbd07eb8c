"""The `dev` stack on simulated EC2, through the real CLIs. The tests share it, in this order."""

import json
import re
from datetime import UTC, datetime, timedelta

import pytest

from runner import Cluster, ClusterError, Job
from tests.e2e.drills import PRELUDE, await_text, lines_of
from tests.examples.training import assert_loss_falls, assert_matches_reference
from tests.rig import wait_for

pytestmark = pytest.mark.slow
STACK = ("--stack", "dev")


@pytest.fixture(scope="module")
def dev(shared_project):
    shared_project.configure("dev")
    shared_project.up("dev")
    return shared_project


def jobs_of(project, *where):
    return json.loads(project.runner("jobs", "--json", *(where or STACK), check=True).stdout)


def test_a_second_up_changes_nothing(dev):
    dev.up("dev", "--expect-no-changes")


def test_without_aws_credentials_there_is_one_message(dev):
    result = dev.runner(
        "launch", *STACK, env={"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
    )
    assert result.returncode == 2
    assert "credentials" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_failed_boot_is_named_with_its_log(dev, shared_cloud):
    node = shared_cloud.nodes()[1]
    node.boot("failed", "the mount of /data timed out")
    result = dev.runner("launch", *STACK)
    node.boot("ready", "")
    assert result.returncode == 125
    assert f"{node.id[-10:]} failed to boot: the mount of /data timed out" in result.stderr
    assert "boot log" in result.stderr
    assert jobs_of(dev) == []


def test_training_on_two_nodes_of_two_ranks_matches_one_process(dev, tmp_path):
    result = dev.runner("launch", *STACK, "--nproc-per-node=2", "--slots-per-node=1", check=True)
    assert "4 ranks on 2 nodes" in result.stderr
    assert_loss_falls(result.stdout)
    (job,) = jobs_of(dev)
    assert {node["instance_type"] for node in job["nodes"]} != {None}
    dev.runner("fetch", job["id"], tmp_path, *STACK, check=True)
    assert_matches_reference(tmp_path / "out" / "final.pt")


def test_the_mpi_job(dev):
    result = dev.runner("launch", *STACK, "-f", "examples/allreduce.yaml", check=True)
    assert re.search(r"MPI all-reduce over \d ranks is correct", result.stdout)


def test_a_node_with_the_wrong_host_key_is_refused(dev, shared_cloud):
    node = shared_cloud.nodes()[1]
    node.new_host_key()
    result = dev.runner("launch", *STACK)
    assert result.returncode == 125
    assert re.search(rf"Refusing \S*{node.id[-10:]}: the host key", result.stderr)
    shared_cloud.client("ec2").terminate_instances(InstanceIds=[node.id])
    wait_for(
        lambda: len(shared_cloud.nodes()) == 2 and node not in shared_cloud.nodes(),
        "its replacement",
    )


@pytest.fixture
def cluster(dev, monkeypatch):
    dev.activate(monkeypatch)
    with Cluster.from_stack("dev") as opened:
        yield opened


def script_job(folder, script, **keys):
    (folder / "main.py").write_text(PRELUDE + script)
    return Job(run=["main.py"], launcher="env", workdir=folder, **keys)


def test_an_unreachable_node_is_named_with_its_console(cluster, shared_cloud, monkeypatch):
    monkeypatch.setattr("runner.remote.client.REACHABLE_WITHIN", timedelta(0))
    node = shared_cloud.nodes()[0]
    node.console += "\nKernel panic - not syncing\n"
    node.kill()
    with pytest.raises(ClusterError) as raised:
        cluster.wait_ready()
    node.start()
    assert re.search(
        rf"Cannot reach \S*{node.id[-10:]}: .*Connection refused", raised.value.message
    )
    assert "Kernel panic" in raised.value.fix


def test_a_store_that_nodes_cannot_write_stops_the_launch(cluster, shared_cloud, tmp_path):
    cluster.wait_ready()
    before = len(cluster.jobs())
    shared_cloud.fail("s3:PutObject")
    with pytest.raises(ClusterError, match="cannot write to the store"):
        cluster.launch(script_job(tmp_path, "pass"))
    shared_cloud.reset()
    assert len(cluster.jobs()) == before


def test_logs_and_cancel_work_through_the_store_alone(cluster, dev, tmp_path):
    handle = cluster.launch(script_job(tmp_path, "print('up'); time.sleep(1000)"))
    with Cluster.from_store(dev.outputs("dev")["cluster"]["store"]) as store:
        await_text(store.job(handle.id), "] up", 2)
        assert store.job(handle.id).cancel().state == "cancelled"


def test_a_node_gets_a_password_for_ecr_under_its_own_role(cluster, shared_cloud):
    ask = f"from runner.node.aws import *; print(len(registry_password({shared_cloud.region!r})))"
    (result,) = cluster.run(["python3", "-c", ask], on="chief")
    assert result.exit_code == 0, result.stderr
    assert int(result.stdout) > 0


def test_a_fallback_to_sockets_is_reported(cluster, tmp_path):
    script = """
log = os.environ["NCCL_DEBUG_FILE"].replace("%p", "1")
Path(log).write_text("host:1:1 [0] NCCL INFO Using network Socket\\n")
"""
    outcome = cluster.launch(script_job(tmp_path, script)).wait()
    assert outcome.succeeded
    assert "EFA IS NOT IN USE" in outcome.report()


def test_the_folder_is_exported_to_the_jobs_nodes_alone_and_only_while_it_runs(
    cluster, shared_cloud, tmp_path
):
    def verbs(job):
        before = [len(node.nfs_calls()) for node in shared_cloud.nodes()]
        handle = cluster.launch(job)
        assert handle.wait().succeeded
        calls = {
            n.id: n.nfs_calls()[at:] for n, at in zip(shared_cloud.nodes(), before, strict=True)
        }
        return handle, [calls[node.instance_id] for node in handle.info().nodes]

    (code := tmp_path / "code").mkdir()
    handle, (first, other) = verbs(script_job(code, "open('both', 'a').write('x')"))
    assert [file.read_text() for file in handle.fetch(tmp_path / "out")] == ["xx"]
    assert [call[0] for call in first] == [
        "systemctl",
        "rpc.nfsd",
        "exportfs",
        "mount",
        "umount",
        "exportfs",
    ]
    assert [call[0] for call in other] == ["mount", "umount"]
    clients = sorted(node.address for node in shared_cloud.nodes())
    assert sorted(word.partition(":")[0] for word in first[2][3:]) == clients
    assert first[5] == ["exportfs", "-u", *first[2][3:]]
    assert verbs(script_job(code, "pass", nodes=1))[1] == [[]]
    assert verbs(script_job(code, "pass", shared_disk=False))[1] == [[], []]


def test_a_folder_that_cannot_be_shared_fails_the_job_before_any_rank(
    cluster, shared_cloud, tmp_path
):
    victim = shared_cloud.node(cluster.nodes[1].instance_id)
    (broken := victim.boot_dir / "broken-mount").write_text("mount.nfs4: Connection timed out")
    handle = cluster.launch(script_job(tmp_path, "print('a rank ran')", restarts=1))
    outcome = handle.wait()
    broken.unlink()
    assert (outcome.failure.cause, outcome.attempts) == ("shared_disk", 1)
    assert "Connection timed out" in outcome.report()
    assert "a rank ran" not in handle.text()
    assert shared_cloud.node(cluster.nodes[0].instance_id).nfs_calls()[-1][:2] == ["exportfs", "-u"]


def test_a_node_killed_during_an_upload_leaves_the_last_whole_checkpoint(
    cluster, shared_cloud, tmp_path, monkeypatch
):
    monkeypatch.setenv("TOKEN", "s3cret-value-3")
    script = """
if ATTEMPT:
    found = sorted((f.name, f.read_bytes().count(b"1")) for f in OUT.iterdir())
    print("restored", len(os.environ["TOKEN"]), *found)
    sys.exit()
if RANK == 0:
    (OUT / "step-1").write_bytes(b"1" * 20_000_000)
    until("go")
    (OUT / "step-1").unlink()
    (OUT / "step-2").write_bytes(b"2" * 200_000_000)
time.sleep(1000)
"""
    (tmp_path / "code").mkdir()
    handle = cluster.launch(
        script_job(tmp_path / "code", script, restarts=1, secrets=["TOKEN"], grace="1s")
    )
    monkeypatch.delenv("TOKEN")
    wait_for(lambda: handle.fetch(tmp_path / "early"), "the first checkpoint to be stored")
    victim = shared_cloud.node(handle.info().nodes[0].instance_id)
    s3, bucket = shared_cloud.client("s3"), f"muster-{shared_cloud.account}-{shared_cloud.region}"
    (victim.home / "go").touch()
    wait_for(
        lambda: s3.list_multipart_uploads(Bucket=bucket).get("Uploads"),
        "the second upload to begin",
    )
    victim.kill()
    shared_cloud.client("ec2").terminate_instances(InstanceIds=[victim.id])

    outcome = handle.wait()  # EC2's word is taken, without waiting out `lost_after`
    assert (outcome.state, outcome.attempts) == ("succeeded", 2), outcome.report()
    for rank in (0, 1):
        assert lines_of(handle.text(), rank) == ["restored 14 ('step-1', 20000000)"]
    names = [p["Name"] for p in shared_cloud.client("ssm").describe_parameters()["Parameters"]]
    assert not [name for name in names if "/secrets/" in name]


def test_a_near_deadline_stops_the_job_and_flushes(cluster, dev, shared_cloud, tmp_path):
    name, ssm = (
        dev.outputs("dev")["cluster"]["aws"]["deadline_parameter"],
        shared_cloud.client("ssm"),
    )
    real = ssm.get_parameter(Name=name)["Parameter"]["Value"]
    soon = (datetime.now(UTC) + timedelta(seconds=315)).strftime("%Y-%m-%dT%H:%M:%SZ")
    ssm.put_parameter(Name=name, Value=soon, Overwrite=True)
    script = """
signal.signal(signal.SIGTERM, lambda *_: sys.exit((OUT / str(RANK)).touch()))
time.sleep(1000)
"""
    (tmp_path / "code").mkdir()
    handle = cluster.launch(script_job(tmp_path / "code", script, restarts=1))
    outcome = handle.wait()
    ssm.put_parameter(Name=name, Value=real, Overwrite=True)
    assert (outcome.failure.cause, outcome.exit_code, outcome.attempts) == ("deadline", 124, 1)
    assert len(handle.fetch(tmp_path / "out")) == 2


def test_destroy_leaves_nothing_but_the_results(dev, shared_cloud, tmp_path):
    dev.destroy("dev")
    assert [each for each in shared_cloud.leftovers() if "s3" not in str(each).lower()] == []
    wait_for(lambda: not shared_cloud.processes() and not dev.processes(), "every process to end")
    training = jobs_of(dev)[0]
    assert_loss_falls(dev.runner("logs", training["id"], *STACK, check=True).stdout)
    dev.runner("fetch", training["id"], tmp_path, *STACK, check=True)
    assert (tmp_path / "out" / "final.pt").exists()
    assert "is not up" in dev.runner("launch", *STACK).stderr
