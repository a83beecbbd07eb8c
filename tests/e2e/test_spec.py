import json
from itertools import permutations

import pytest

from runner import Cluster
from tests.rig import wait_for
from tests.rig.sshd import USER
from tests.runner.spec.test_resource_spec import NVIDIA_SMI

pytestmark = pytest.mark.slow


def test_it_connects_to_nothing_unless_asked_to_probe(project, loopback_hosts):
    hosts = loopback_hosts(2)
    stated = json.loads(project.runner("spec", *hosts.args, "--json", check=True).stdout)
    assert [node.connections() for node in hosts] == [0, 0]
    assert stated["chief"] == "node0"
    for node in stated["nodes"]:
        assert (node["slots"], node["ssh"]["user"], node["ssh"]["port"]) == (None, USER, hosts.port)
    probed = json.loads(project.runner("spec", *hosts.args, "--json", "--probe", check=True).stdout)
    for node in probed["nodes"]:
        assert node["devices_known"]
        assert node["slots"] == len(node["gpus"] or node["cpus"])


def test_probing_reads_the_links_between_the_listed_gpus(project, loopback_hosts):
    hosts = loopback_hosts(1)
    stand_in = hosts[0].home / "nvidia-smi"
    stand_in.write_text(f"#!/bin/sh\n[ $1 != topo ] || cat <<'END'\n{NVIDIA_SMI}END\n")
    stand_in.chmod(0o755)
    hosts.hostfile.write_text(
        "nodes: [{address: node0, gpus: [0, 1, 7]}]\nssh: {shared_envs: {PATH: '~/:$PATH'}}\n"
    )
    result = project.runner("spec", *hosts.args, "--probe", "--json", check=True)
    link = json.loads(result.stdout)["nodes"][0]["gpu_links"][0]
    assert (link["gpus"], link["gbps"], link["basis"]) == ([0, 1], 450, "nominal")
    assert "node0 has no GPU 7" in result.stderr


def test_measuring_covers_every_pair_and_leaves_nothing_running(loopback_hosts):
    hosts = loopback_hosts(3, slots=1)
    with Cluster.from_hosts(hosts.hostfile, ssh_config=hosts.ssh_config) as cluster:
        assert cluster.spec.bandwidth("node0", "node1").basis == "nominal"
        spec = cluster.measure(seconds=0.05)
        wait_for(
            lambda: not any("measure.py" in each.command for each in hosts.processes()),
            "the measuring programs to end",
        )
    for a, b in permutations(spec.nodes, 2):
        assert spec.bandwidth(a, b).basis == "measured"
        assert spec.latency_ms(a, b) > 0


def test_a_throttled_node_is_flagged_and_a_broken_link_is_named(project, isolated_hosts):
    hosts = isolated_hosts(3, slots=1)
    throttle = "tc qdisc add dev eth0 root tbf rate 8mbit burst 16k latency 20ms"
    hosts.run(1, throttle.split(), check=True)
    result = project.runner("spec", *hosts.args, "--measure", "--seconds", "0.2", check=True)
    assert f"{hosts[1].name} is slow: it sends at 0.00" in result.stderr
    assert "Measured TCP bandwidth in Gbit/s" in result.stdout

    for a, b in ((0, 2), (2, 0)):
        hosts.run(a, ["ip", "route", "add", "unreachable", hosts[b].address], check=True)
    flags = ["--hosts", f"{hosts[0].name},{hosts[2].name}", "--ssh-config", hosts.ssh_config]
    result = project.runner("spec", *flags, "--measure")
    assert result.returncode == 125
    assert f"{hosts[0].name} to {hosts[2].name}: No route to host" in result.stderr
