"""The queue on a `local` stack and on `--hosts`, with controllers that race and die."""

import asyncio
import json
from collections import Counter

import pytest

from runner import AsyncCluster, Cluster, Job
from runner.jobs import supervisors
from tests.rig import wait_for

pytestmark = pytest.mark.slow
STACK = ("--stack", "local")


def test_a_sweep_grows_a_local_pool_from_zero_and_back_under_two_controllers(project, tmp_path):
    pools = {"cpu": {"nodes": 0, "max_nodes": 2}}
    project.configure("local", {"pools": pools, "queues": {"main": ["cpu"]}})
    project.up("local")
    words = ["submit", *STACK, "--launcher=env", "--workdir=examples", "--nproc-per-node=1"]
    never = project.runner(*words, "--nodes=3", "true")
    assert (never.returncode, "could ever run the job" in never.stderr) == (2, True)

    run = f"echo {{lr}}-{{seed}} >>{tmp_path}/ran; [ {{lr}}{{seed}} != 33 ] || exit 7"
    submitted = project.runner(
        *words, "--sweep", "lr=1,2,3", "--sweep", "seed=1,2,3", "--run", run, check=True
    )
    assert "No controller is alive" in submitted.stderr
    doomed = project.runner(
        *words, "--sweep", "n=1,2", "--run", f"echo {{n}} >>{tmp_path}/ran", check=True
    )
    project.runner("cancel", doomed.stdout.strip(), *STACK, check=True)
    listed = json.loads(project.runner("jobs", "--json", *STACK).stdout)
    assert Counter(job["state"] for job in listed) == {"queued": 9, "cancelled": 2}
    assert listed[0]["waiting"].startswith("for a controller")

    watching = project.spawn_runner("status", "--watch", *STACK)
    assert any("Queue: 0 running, 9 waiting. No controller" in line for line in watching.stdout)
    watching.terminate()

    controllers = [project.spawn_runner("controller", "--until-idle", *STACK) for _ in range(2)]
    assert project.runner("wait", submitted.stdout.strip(), *STACK).returncode == 7
    for controller in controllers:
        said = controller.communicate(timeout=120)[1]
        assert controller.returncode == 0, said
    assert sorted((tmp_path / "ran").read_text().split()) == [
        f"{a}-{b}" for a in "123" for b in "123"
    ]
    assert json.loads(project.runner("status", "--json", *STACK).stdout)["nodes"] == []


def test_hosts_only_schedule_and_priority_goes_first(drill, tmp_path):
    def submit(name, **options):
        return drill.cluster.submit(
            drill.job(run=f"[ $RANK != 0 ] || echo {name} >>{tmp_path}/ran", nodes=2), **options
        )

    handles = [submit("first"), submit("second"), submit("urgent", priority=1)]
    drill.cluster.control(until_idle=True)
    assert [handle.info().state for handle in handles] == ["succeeded"] * 3
    assert (tmp_path / "ran").read_text().split() == ["urgent", "first", "second"]
    assert len(drill.cluster.nodes) == 2


def test_a_job_runs_the_code_as_it_was_submitted(drill):
    handle = drill.cluster.submit(drill.job("print('as submitted')"))
    drill.job("print('edited')")
    drill.cluster.control(until_idle=True)
    assert handle.text().count("as submitted") == 2


@pytest.mark.parametrize("nodes_started", [0, 1])
def test_the_next_controller_finishes_a_start_that_was_cut_short(drill, monkeypatch, nodes_started):
    handle = drill.cluster.submit(drill.job(run="echo ran $RANK", nodes=2))

    async def die_while_starting():
        died = asyncio.Event()

        async def start_some(machines, submission, attempt, nodes, tasks):
            if nodes_started:
                await supervisors.start_supervisors(
                    machines, submission, attempt, nodes[:1], tasks[:1]
                )
            died.set()

        monkeypatch.setattr("runner.jobs.start.start_supervisors", start_some)
        async with AsyncCluster.from_hosts(
            drill.hosts.hostfile, ssh_config=drill.hosts.ssh_config
        ) as cluster:
            controller = asyncio.create_task(cluster.control())
            await died.wait()
            controller.cancel()
            await asyncio.wait([controller])

    asyncio.run(die_while_starting())
    monkeypatch.setattr("runner.jobs.start.start_supervisors", supervisors.start_supervisors)
    drill.cluster.control(until_idle=True)
    assert (handle.info().state, handle.info().attempts) == ("succeeded", 1)
    assert handle.text().count("] ran") == 4


def test_the_controller_restarts_a_detached_launch(drill):
    handle = drill.launch("sys.exit(ATTEMPT == 0)", restarts=1)
    drill.cluster.control(until_idle=True)
    assert (handle.info().state, handle.info().attempts) == ("succeeded", 2)


def test_a_recreated_stack_inherits_no_queue(project, monkeypatch):
    project.configure("local")
    project.up("local")
    project.activate(monkeypatch)
    with Cluster.from_stack("local") as cluster:
        job_id = cluster.submit(Job(run=["true"], workdir="examples")).id
    project.destroy("local")
    project.up("local")
    with Cluster.from_stack("local") as cluster:
        cluster.control(until_idle=True)
        assert "stack that is gone" in wait_for(lambda: cluster.job(job_id).info().waiting)
        assert cluster.job(job_id).cancel().attempts == 0
