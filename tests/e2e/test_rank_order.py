"""EC2's topology decides the order of ranks, and which nodes a small job gets."""

import pytest

from runner import Cluster, Job

pytestmark = pytest.mark.slow


def test_neighbouring_ranks_share_a_switch(cloud, cloud_project, monkeypatch):
    cloud_project.configure("dev", {"pools": {"gpu": {"instance_type": "g6e.8xlarge", "nodes": 4}}})
    cloud_project.up("dev")
    cloud_project.activate(monkeypatch)
    with Cluster.from_stack("dev") as cluster:
        nodes = cluster.nodes
    for node, leaf in zip(nodes, "abab", strict=True):
        cloud.topology[node.instance_id] = ["nn-top", "nn-middle", f"nn-{leaf}"]
    ring = [nodes[index] for index in (0, 2, 1, 3)]

    with Cluster.from_stack("dev") as cluster:
        assert cluster.hostfile("plain").split() == [node.address for node in ring]
        for count in (4, 2):
            handle = cluster.launch(
                Job(run=["true"], launcher="env", workdir="examples", nodes=count)
            )
            assert handle.wait().succeeded
            assert [each.name for each in handle.info().nodes] == [n.name for n in ring[:count]]
