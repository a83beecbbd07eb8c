"""The queue on simulated EC2, from zero nodes and back."""

import json
import random
import threading
from collections import Counter

import pytest

from runner import Cluster, Job
from tests.rig import wait_for

pytestmark = pytest.mark.slow
STACK = ("--stack", "dev")
BUDGETS = {"spot": 3, "small": 3, "backup": 1}


@pytest.fixture(scope="module")
def dev(shared_project):
    def pool(name, instance_type, **keys):
        return {
            "instance_type": instance_type,
            "image": "ubuntu",
            "nodes": 0,
            "max_nodes": BUDGETS[name],
            "slots": 2,
            **keys,
        }

    pools = {
        "spot": pool("spot", "c5.large", market="spot"),
        "small": pool("small", "m5.large"),
        "backup": pool("backup", "r5.large"),
    }
    queues = {"cheap": ["spot"], "sure": ["small", "backup"]}
    shared_project.configure("dev", {"pools": pools, "queues": queues, "access": "public"})
    shared_project.up("dev")
    return shared_project


@pytest.fixture
def cluster(dev, shared_cloud, monkeypatch):
    dev.activate(monkeypatch)
    with Cluster.from_stack("dev") as opened:
        yield opened
    shared_cloud.reset()


def job(run, **keys):
    return Job(run=run, launcher="env", workdir="examples", nproc_per_node=1, **keys)


def test_twenty_jobs_run_once_within_budget_while_controllers_die_and_spot_is_reclaimed(
    dev, cluster, shared_cloud, tmp_path
):
    chance, over, peaks = random.Random(5), threading.Event(), Counter()

    def watch_budgets():
        while not over.wait(0.05):
            for pool, count in Counter(
                node.tags["muster:pool"] for node in shared_cloud.nodes()
            ).items():
                peaks[pool] = max(peaks[pool], count)

    record = f"[ $RANK != 0 ] || echo $MUSTER_JOB_ID >>{tmp_path}/ran"
    hold = f"echo $MUSTER_NODE >{tmp_path}/victim; sleep 1000"
    held = f"[ $MUSTER_ATTEMPT != 0 ] || {{ {hold}; }}; {record}"
    handles = [cluster.submit(job(held, queue="cheap", restarts=1, slots_per_node=2))]
    for _ in range(19):
        handles.append(
            cluster.submit(
                job(record, queue=chance.choice(["cheap", "sure"]), nodes=chance.randint(1, 3))
            )
        )
    threading.Thread(target=watch_budgets, daemon=True).start()

    victim = tmp_path / "victim"
    for doing in ("Growing", "started", "victim", "Job", "Job"):
        controller = dev.spawn_runner("controller", *STACK)
        if doing == "victim":
            name = wait_for(lambda: victim.exists() and victim.read_text().strip(), timeout=120)
            shared_cloud.reclaim(
                next(n.id for n in shared_cloud.nodes() if n.id.endswith(name[-10:]))
            )
        else:
            assert any(doing in line for line in controller.stderr)
        controller.kill()
        controller.wait()
    dev.runner("controller", "--until-idle", *STACK, check=True, timeout=400)
    over.set()

    listed = json.loads(dev.runner("jobs", "--json", *STACK).stdout)
    assert [(each["state"], each["attempts"]) for each in listed] == [("succeeded", 2)] + [
        ("succeeded", 1)
    ] * 19
    assert sorted((tmp_path / "ran").read_text().split()) == sorted(handle.id for handle in handles)
    assert peaks["spot"] == 3
    assert all(peaks[pool] <= most for pool, most in BUDGETS.items())
    wait_for(lambda: not shared_cloud.nodes(), "the pools to be empty")
    assert {pool.size for pool in cluster.status().pools.values()} == {0}


def test_a_pool_with_no_capacity_yields_and_aws_errors_do_not_end_the_controller(
    dev, cluster, shared_cloud
):
    handle = cluster.submit(job("true", queue="sure"))
    shared_cloud.fail("autoscaling:DescribeAutoScalingGroups")
    controller = dev.spawn_runner("controller", "--until-idle", *STACK)
    while "Trying again" not in (line := controller.stderr.readline()):
        assert line
    shared_cloud.reset()
    shared_cloud.set_capacity(0, instance_type="m5.large")
    said = controller.communicate(timeout=200)[1]
    assert controller.returncode == 0, said
    assert (handle.info().state, handle.info().nodes[0].pool) == ("succeeded", "backup")
    assert {pool.size for pool in cluster.status().pools.values()} == {0}


def test_nodes_that_keep_failing_to_boot_are_not_launched_for_ever(dev, cluster, shared_cloud):
    handle = cluster.submit(job("true", queue="cheap"))
    shared_cloud.set_boot("failed", "no driver")
    result = dev.runner("controller", "--until-idle", *STACK)
    assert result.returncode == 125
    assert result.stderr.count("warning: spot-") == 3
    assert (
        "failed to boot: no driver\nThe end of its boot log"
        in result.stderr.rpartition("error:")[2]
    )
    wait_for(lambda: not shared_cloud.nodes(), "the failed nodes to go")

    shared_cloud.reset()
    dev.runner("controller", "--retry", "--until-idle", *STACK, check=True)
    assert handle.info().state == "succeeded"
