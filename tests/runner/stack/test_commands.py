"""The commands where there is no AWS stack, and clusters that a program makes for itself."""

import asyncio
import http.server
import json
import re
import signal
import sys
import threading
import time
from unittest import mock

import pytest

from runner import AsyncCluster, BadInput, Cluster, ClusterError, Job, Progress
from runner.stack.up import StackUp
from tests.rig import wait_for
from tests.runner.backends.aws.stacks import GPU, Stack

pytestmark = pytest.mark.slow

LOCAL = {"backend": "local", "pools": {"cpu": {"nodes": 1, "max_nodes": 3}}}


@pytest.fixture(autouse=True)
def sigterm_as_it_was():
    before = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, before)


def stacks_and_files(project):
    listed = json.loads(project.pulumi("stack", "ls", "--json").stdout)
    files = {path.name: path.read_text() for path in project.root.glob("Pulumi.*.yaml")}
    return [(each["name"], each["current"]) for each in listed], files


def test_a_local_stack_has_the_same_life(project, monkeypatch):
    project.configure("local", LOCAL, init=False)
    stack = Stack(project, "local")
    assert stack.json("plan")["hourly_usd"] == 0
    [node] = stack.json("up")["nodes"]
    assert (node["pool"], node["address"], node["state"]) == ("cpu", "127.0.0.1", "running")
    assert len(stack.json("scale", "cpu", "3")["added"]) == 2
    assert "may have 0 to 3 nodes, not 4" in stack.refused(2, "scale", "4")
    assert "Did you mean 'cpu'?" in stack.refused(2, "scale", "cpus=1")
    assert "no deadline" in stack.refused(2, "extend", "1h")
    assert stack.json("allow")["cidr"] is None
    project.activate(monkeypatch)
    with pytest.raises(BadInput, match="is in use"):
        Cluster.up("local", LOCAL, ephemeral=True)

    job = stack.hold(1)
    assert len(stack.json("scale", "1")["removed"]) == 2
    assert job in stack.refused(125, "down")
    before = stacks_and_files(project)
    with pytest.raises(ClusterError, match="removes nodes that are in use"):
        Cluster.up("local", LOCAL | {"pools": {"renamed": {"nodes": 1}}})
    assert stacks_and_files(project) == before

    with Cluster.from_stack("local") as cluster:
        late, refusals = Job(run=["true"], workdir="examples"), []
        cluster.submit(late).cancel()  # the refused `down` has closed nothing

        class Submitting(Progress):
            def waiting(self, text):
                if text and text.startswith("Stopping the jobs"):
                    with pytest.raises(ClusterError, match="`down` has begun") as refusal:
                        cluster.submit(late)
                    refusals.append((refusal, cluster.queue_state().waiting))

        assert Cluster.down("local", force=True, progress=Submitting()).stopped_jobs == [job]
    assert [waiting for _, waiting in refusals] == [{}]
    monkeypatch.undo()
    assert project.processes() == []
    assert "stopping" in stack.run("logs", job).stdout


def test_status_of_hosts_connects_to_nothing(project):
    (project.root / "hosts").write_text("one.invalid slots=8\ntwo.invalid slots=8\n")
    status = json.loads(project.runner("status", "--hosts=hosts", "--json", check=True).stdout)
    assert [node["name"] for node in status["nodes"]] == ["one.invalid", "two.invalid"]
    assert project.runner("scale", "--hosts=hosts", "1").returncode == 2


def test_a_refusal_leaves_no_stack_and_a_file_is_planned_without_one(cloud, cloud_project):
    cloud_project.configure("dev", {"max_hourly_usd": 1}, init=False)
    before = stacks_and_files(cloud_project)
    assert "above the limit" in Stack(cloud_project, "dev").refused(2, "up")
    assert (stacks_and_files(cloud_project), cloud.leftovers()) == (before, [])

    file = cloud_project.folder / "wish.json"
    file.write_text(json.dumps({"allow_from": "127.0.0.1/32", "pools": {"gpu": GPU}}))
    shown = cloud_project.runner("plan", "--config", file, "--json", cwd=file.parent, check=True)
    assert json.loads(shown.stdout)["full_hourly_usd"] == pytest.approx(4 * 2.0144)


def test_an_ephemeral_cluster_waits_for_capacity_and_goes_on_an_error(
    cloud, cloud_project, monkeypatch
):
    cloud_project.configure("local")
    before = stacks_and_files(cloud_project)
    cloud_project.activate(monkeypatch)
    monkeypatch.setattr("runner.backends.aws.provision._PAUSE", 0.1)
    config = cloud.stack_config | {"zones": ["us-west-2a"], "pools": {"gpu": GPU}}
    cloud.set_capacity(1)

    class Relenting(Progress):
        def note(self, text):
            if "Nothing is left to try" in text:
                cloud.set_capacity(None)

    async def work():
        opening = AsyncCluster.up("sweep", config, ephemeral=True, wait="1h", progress=Relenting())
        async with opening as cluster:
            assert cloud_project.outputs("sweep")["cluster"]["pools"]["gpu"]["idle_timeout"] == 1800
            raise LookupError(len(await cluster.run("true")))

    with pytest.raises(LookupError, match="2"):
        asyncio.run(work())
    assert (stacks_and_files(cloud_project), cloud.leftovers()) == (before, [])


def test_an_ephemeral_cluster_goes_when_interrupted_inside_pulumi(cloud, cloud_project):
    before = stacks_and_files(cloud_project)
    config = cloud.stack_config | {"pools": {"gpu": GPU}}
    program = cloud_project.spawn(
        sys.executable,
        "-c",
        "import signal, runner\n"
        f"with runner.Cluster.up('sweep', {config!r}, ephemeral=True): signal.pause()",
    )
    wait_for(lambda: cloud.calls("ec2:CreateVpc"), "Pulumi to begin", 180)
    program.send_signal(signal.SIGINT)
    assert program.communicate(timeout=240)[1].endswith("KeyboardInterrupt\n")
    assert (stacks_and_files(cloud_project), cloud.leftovers()) == (before, [])
    assert cloud_project.processes() == []


def test_a_destroy_that_a_signal_cuts_short_is_finished():
    up = StackUp(None, "sweep", Progress(), ephemeral=True)
    up._begun, up._destroy = True, mock.AsyncMock(side_effect=[asyncio.CancelledError, None])
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(up.undo())
    assert up._destroy.await_count == 2


def test_an_ephemeral_cluster_goes_on_sigterm_even_if_that_comes_twice(project):
    before, body = stacks_and_files(project), "print(flush=True); signal.pause()"
    opening = f"runner.Cluster.up('sweep', {LOCAL!r}, ephemeral=True)"
    program = project.spawn(sys.executable, "-c", f"import signal, runner\nwith {opening}: {body}")
    assert program.stdout.readline() == "\n"
    for _ in range(2):
        time.sleep(0.3)
        program.terminate()
    said = program.communicate(timeout=120)[1]
    assert program.returncode == 143, said
    assert (stacks_and_files(project), project.processes()) == (before, [])


def test_the_load_test_example_counts_what_the_server_saw(project):
    seen = []

    class Service(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.path)
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        words = [f"http://127.0.0.1:{server.server_port}/", "--local", "--seconds=1", "--clients=1"]
        result = project.run(sys.executable, "examples/load_test.py", *words, check=True)
        server.shutdown()
    assert re.match(rf"{len(seen)} requests \(\d+/s\), 0 failed", result.stdout)
    assert project.processes() == []
