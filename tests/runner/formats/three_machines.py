"""An imported Ray file on simulated EC2. tests/e2e/test_import.py runs this with no route out,
since Ray asks cloud metadata addresses where it is."""

import json
import subprocess

import pytest
import yaml

from tests.runner.formats.files import OWN

COUNT_NODES = """
import ray
ray.init()
print("alive:", sum(node["Alive"] for node in ray.nodes()), "of", len(ray.nodes()))
"""


@pytest.fixture(scope="module", autouse=True)
def _only_loopback():
    links = subprocess.run(["ip", "-json", "link", "show", "up"], capture_output=True, check=True)
    assert [link["ifname"] for link in json.loads(links.stdout) if link] == ["lo"]


@pytest.fixture(scope="module")
def stack(shared_project):
    shared_project.runner("import", OWN / "ray.yaml", check=True)
    # The simulated nodes have this machine's user, and not `ubuntu`.
    shared_project.configure("vision", {"ssh": None})
    shared_project.up("vision")
    return ["--stack", "vision"]


def test_ray_reports_exactly_three_nodes(shared_project, shared_cloud, stack):
    command = ["python3", "-c", COUNT_NODES]
    result = shared_project.runner("launch", *stack, "--", *command, check=True)
    assert "alive: 3 of 3" in result.stdout
    ran = [(n.tags["muster:pool"], (n.home / "steps").read_text()) for n in shared_cloud.nodes()]
    assert sorted(ran) == [("driver", "shared\nhead\n"), *[("trainers", "shared\nworker\n")] * 2]


def test_the_live_stack_as_autodists_file(shared_project, shared_cloud, stack):
    before = [node.connections() for node in shared_cloud.nodes()]
    result = shared_project.runner("spec", *stack, "--format", "autodist", check=True)
    assert [node.connections() for node in shared_cloud.nodes()] == before
    document = yaml.safe_load(result.stdout)
    chief, *workers = document["nodes"]
    [head] = shared_cloud.nodes({"muster:pool": "driver"})
    assert (chief["address"], chief["chief"], chief["cpus"]) == (head.address, True, [0])
    assert [(each["gpus"], each["network_bandwidth"]) for each in workers] == [([0], 2.5)] * 2
    assert document["ssh"]["trainers"]["port"] == shared_cloud.port
