"""Training through a spot reclaim, on simulated EC2."""

import pytest

from runner import Cluster, Job
from tests.e2e.drills import await_text
from tests.examples.training import assert_matches_reference, losses
from tests.rig import wait_for

pytestmark = pytest.mark.slow


def test_training_that_loses_a_spot_node_ends_with_the_same_weights(
    cloud, cloud_project, monkeypatch, tmp_path
):
    pool = {"instance_type": "c5.large", "nodes": 2, "market": "spot", "image": "ubuntu"}
    cloud_project.configure("dev", {"pools": {"cpu": pool}})
    cloud_project.up("dev")
    cloud_project.activate(monkeypatch)
    # It checkpoints only on TERM, so a notice that is not passed on in time shows as lost steps.
    run = ["train.py", "--step-delay=0.3", "--checkpoint-every=1000"]
    with Cluster.from_stack("dev") as cluster:
        handle = cluster.launch(Job(run=run, workdir="examples", restarts=1))
        await_text(handle, "step 3 loss")
        chief = cluster.chief
        cloud.spot_notice(chief.instance_id)
        assert wait_for(lambda: handle.info().failure, "the attempt to end").cause == "spot_reclaim"
        cloud.reclaim(chief.instance_id)

        outcome = handle.wait()
        assert (outcome.state, outcome.attempts) == ("succeeded", 2), outcome.report()
        assert chief.name not in [node.name for node in handle.info().nodes]
        log = handle.text()
        assert log.count(" loss ") == len(losses(log)) == 40
        handle.fetch(tmp_path)
    assert_matches_reference(tmp_path / "out" / "final.pt")
