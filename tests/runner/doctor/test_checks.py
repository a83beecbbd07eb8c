import pytest

from runner.doctor.checks import Clock, Finding, Reading, Report, clock_from, judge
from runner.doctor.examine import MOST_PEERS, peers_of
from runner.domain.node import Node

GIB = 1 << 30
EIGHT_GPUS = {"accelerator": "nvidia", "accelerators": 8}
EFA = {"efa_interfaces": 4}
WORKING_EFA = {"efa_devices": 4, "efa_provider": True}


def reading(name, node=None, pool="gpu", **measured):
    sound = {"clock": Clock(0, 0.01), "disk_free": 100 * GIB, "disk_total": 200 * GIB, "peers": 1}
    return Reading(Node(name, pool, "", **(node or {})), **(sound | measured))


def faults(*readings):
    found = [each for each in judge(readings) if each.status != "ok"]
    assert all(each.fix for each in found)
    return [(each.check, each.status, *each.nodes) for each in found]


def test_a_sound_cluster_gets_one_line_per_check():
    findings = judge([reading(name, EIGHT_GPUS | EFA, gpus=8, **WORKING_EFA) for name in "ab"])
    checks = ["ssh", "network", "clocks", "disk", "gpus", "efa", "memlock", "versions"]
    assert [(each.check, each.status) for each in findings] == [(name, "ok") for name in checks]


@pytest.mark.parametrize(
    ("node", "measured", "expected"),
    [
        ({}, {"unreachable": {"b": "timed out"}}, ("network", "problem")),
        ({}, {"disk_free": GIB // 2}, ("disk", "problem")),
        ({}, {"disk_free": 5 * GIB}, ("disk", "warning")),
        (EIGHT_GPUS, {"gpus": 7}, ("gpus", "problem")),
        ({"gpus": (0, 3)}, {"gpus": 2}, ("gpus", "problem")),
        ({"gpus": (0, 3)}, {"gpus": 8}, None),
        ({"accelerator": "neuron", "accelerators": 2}, {}, ("gpus", "problem")),
        ({"accelerator": "neuron", "accelerators": 2}, {"neuron_devices": 1}, None),
        (EFA, WORKING_EFA | {"efa_devices": 1}, ("efa", "problem")),
        (EFA, WORKING_EFA | {"efa_provider": False}, ("efa", "problem")),
        (EFA, WORKING_EFA | {"memlock": 8 << 20}, ("memlock", "problem")),
        ({}, {"efa_devices": 1, "memlock": 0}, ("memlock", "warning")),
        ({}, {"memlock": 8 << 20}, None),
        (EIGHT_GPUS, {"gpus": 8, "cuda_error": "error 802"}, ("gpus", "problem")),
        (EFA, WORKING_EFA | {"gpus": 1, "plugin_error": "no such file"}, ("efa", "problem")),
        (EFA, WORKING_EFA | {"cuda_error": "no driver", "plugin_error": "no such file"}, None),
        ({}, {"logout_kills": True}, ("logind", "problem")),
        ({}, {"activates": False}, ("versions", "problem")),
    ],
)
def test_one_node(node, measured, expected):
    assert faults(reading("a", node, **measured)) == ([(*expected, "a")] if expected else [])


@pytest.mark.parametrize(
    ("clocks", "expected"),
    [
        ([(0, 0), (0, 0), (5, 0)], [("clocks", "problem", "c")]),
        ([(0, 0), (0, 0), (5, 4.5)], []),
        ([(-30, 0), (0, 0)], [("clocks", "problem", "a")]),
        ([(30, 0), (30, 0), (0, 0)], [("clocks", "problem", "c")]),
        ([(600, 0), (600, 0)], [("clocks", "warning", "a", "b")]),
    ],
)
def test_clocks(clocks, expected):
    readings = [reading("abc"[n], clock=Clock(*clock)) for n, clock in enumerate(clocks)]
    assert faults(*readings) == expected


def test_the_quickest_round_trip_sets_the_clock():
    assert clock_from([(0, 109, 10), (20, 121, 22)]) == Clock(offset=100, within=1)


def test_versions_differ_only_within_a_pool_and_the_odd_one_is_named():
    usual = {"torch": "2.8", "kernel": "6.1"}
    readings = [
        reading("a", versions=usual | {"torch": "2.7"}),
        reading("b", versions=usual),
        reading("c", versions=usual | {"kernel": "6.2"}),
        reading("d", versions={"kernel": "6.1"}),
        reading("head", pool="cpu", versions={"torch": "1.0"}),
    ]
    assert faults(*readings) == [
        ("versions", "warning", "c"),
        ("versions", "problem", "a"),
        ("versions", "problem", "d"),
    ]
    assert "torch is 2.7, but 2.8 on b, c." in [each.message for each in judge(readings)]


def test_without_an_expected_count_fewer_gpus_than_a_neighbour_is_a_warning():
    readings = [reading("a", gpus=4), reading("b", gpus=3), reading("c", gpus=3)]
    assert faults(*readings) == [("gpus", "warning", "b", "c")]
    assert Report(judge(readings), readings).ok


def test_nothing_is_called_sound_when_no_node_answered():
    absent = [Finding("ssh", "problem", ("a",), "Cannot reach it.", "Start it.")]
    assert judge([], absent) == absent
    assert not Report(absent, []).ok


def test_peers_are_all_the_others_up_to_a_limit():
    assert peers_of(1, "abc") == ["c", "a"]
    assert len(set(peers_of(999, range(1000))) - {999}) == MOST_PEERS
