import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner import BadInput, Cluster, SSHConfig
from runner.formats.autodist import activation
from runner.formats.hostfile import parse_hostfile, read_hosts
from tests.runner.formats.files import samples

SPEC = """\
nodes:
  - address: 10.0.0.2
    cpus: [2, 1]
    ssh_config: cpu
  - address: 10.0.0.1
    gpus: [3, 1, 3]
    cpus: [0, 1]
    chief: true
    ssh_config: gpu
ssh:
  gpu: {username: ana, port: 2200, python_venv: source venv/bin/activate}
  cpu: {username: ben}
"""


@pytest.fixture
def notes():
    return []


@pytest.fixture
def read(tmp_path, notes):
    def run(data):
        (tmp_path / "hosts").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_hosts(tmp_path / "hosts", notes.append)

    return run


def slots(hosts):
    return [(host.address, host.slots) for host in hosts]


@pytest.mark.parametrize(
    "data",
    [
        "b slots=8\na slots=2\n",
        "b:8\na:2",
        "b 8\na 2\n",
        "b:8,a:2\n",
        "b max_slots=8\na slots=2 max-slots=4\n",
        "# ours\n\n \tb\tSLOTS = 8  # big\r\na\xa0slots='2' \r\n",
        "b : 8\n\u200ba count=2\n",
        "b slots=8\r\na slots=2".encode("utf-16"),
    ],
)
def test_every_dialect_reads_alike(read, notes, data):
    assert slots(read(data)) == [("b", 8), ("a", 2)]
    assert not notes


def test_users_ports_and_ipv6(read):
    hosts = read("ana@a port=2200\nb:2 user=ben\n2001:DB8:0::1 slots=2\n[::1]:4\n::2\n")
    assert [(h.name, h.address, h.slots, h.user, h.port) for h in hosts] == [
        ("a", "a", None, "ana", 2200),
        ("b", "b", 2, "ben", None),
        ("ip6-2001-db8--1", "2001:db8::1", 2, None, None),
        ("ip6---1", "::1", 4, None, None),
        ("ip6---2", "::2", None, None, None),
    ]


def test_a_host_listed_twice_is_one_node_with_a_note(read, notes):
    assert slots(read("a\nb slots=1\nA slots=4\n")) == [("a", 4), ("b", 1)]
    assert "line 3: a is listed twice, and is one node with slots=4" in notes[0]


def test_two_ports_at_one_address_are_two_nodes(read):
    assert [host.name for host in read("a\na port=2200\n")] == ["a-22", "a-2200"]


@pytest.mark.parametrize(
    ("line", "said"), [("a slots=2 spare", "only the host"), ("a:2222", "a count of slots")]
)
def test_what_may_be_misread_is_noted(read, notes, line, said):
    assert read(line)[0].slots in (2, 2222)
    assert said in notes[0]


@pytest.mark.parametrize(
    "line",
    [
        *("b slots=0", "b slots=two", "b slot=2", "b slots=4 max_slots=2", "b:2 slots=2", "b c"),
        *("b slots=1 c slots=1", "b port=70000", "b:", "-oProxyCommand=x", "-x@b", "../b", ".."),
        *("b;id", "$(id)", "10.0.0.256", "010.0.0.1", "8", "fe80::1%eth0", "b" * 300, "büro"),
        *("b[3-1]", "b[1-", "b[0-999999999]", "b[0-999][0-999]"),
    ],
)
def test_a_bad_line_is_refused_by_number(read, line):
    with pytest.raises(BadInput, match="line 2: "):
        read(f"a\n{line}\n")


def test_another_tools_file_is_sent_to_import_without_being_quoted(read):
    with pytest.raises(BadInput, match=r"looks like YAML.*\n.*run `import`") as caught:
        read("git_pass: hunter2\n")
    assert "hunter2" not in str(caught.value)


@given(st.text("ab1-.:@[],= \t/%'", max_size=14))
def test_whatever_is_accepted_is_safe_as_a_folder_and_a_word(text):
    try:
        hosts = parse_hostfile(text, "test", lambda _: None)
    except BadInput:
        return
    for host in hosts:
        assert host.name[0].isalnum()
        assert set(host.name) <= set("abip0123456789.-")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("gpu[08-11]", ["gpu08", "gpu09", "gpu10", "gpu11"]),
        ("head,r[1-2]n[1,3].lab", ["head", "r1n1.lab", "r1n3.lab", "r2n1.lab", "r2n3.lab"]),
        ("10.0.0.[9-10]:8", ["10.0.0.9", "10.0.0.10"]),
        ("gpu1,", ["gpu1"]),
        ("localhost", ["localhost"]),
    ],
)
def test_inline_lists(text, names):
    with Cluster.from_hosts(text) as cluster:
        assert [node.name for node in cluster.nodes] == names


def test_a_mistyped_file_is_not_taken_for_a_host():
    with pytest.raises(BadInput, match=r"There is no file hosts\.txt"):
        Cluster.from_hosts("hosts.txt")


def test_a_resource_spec_gives_nodes_their_gpus_and_logins(tmp_path):
    (tmp_path / "spec").write_text(SPEC)
    with Cluster.from_hosts(tmp_path / "spec") as cluster:
        chief, other = cluster.nodes
    assert (chief.name, chief.gpus, chief.slots, chief.accelerators) == ("10.0.0.1", (1, 3), 2, 2)
    assert (chief.accelerator, chief.ssh_user, chief.ssh_port) == ("nvidia", "ana", 2200)
    assert (other.gpus, other.slots, other.ssh_user, other.ssh_port) == ((), 3, "ben", None)


def test_the_last_chief_wins_and_a_repeated_node_has_the_devices_of_both(read, notes):
    more = "  - {address: 10.0.0.2, gpus: [5], chief: Yes, ssh_config: cpu}\nssh:"
    hosts = read(SPEC.replace("ssh:", more))
    assert [(host.address, host.gpus) for host in hosts] == [
        ("10.0.0.2", (5,)),
        ("10.0.0.1", (1, 3)),
    ]
    assert ["listed twice" in notes[0], "several chiefs" in notes[1]] == [True, True]


def test_an_unnamed_ssh_block_serves_every_node(read, notes):
    [host] = read("nodes:\n  - address: a\nssh:\n  username: ana\n  port: '23'\n")
    assert (host.user, host.port, notes) == ("ana", 23, [])


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("    chief: true\n", "", "line 1: nodes has no chief"),
        ("ssh_config: cpu", "ssh_config: cpus", r"line 4: .* no SSH group.\nDid you mean 'cpu'"),
        ("gpus: [3, 1, 3]", "gpus: 2", "line 6: .* list of indices, not a count"),
        ("gpus: [3, 1, 3]", "gpu: [0]", "Did you mean 'gpus'"),
        ("gpus: [3, 1, 3]", "gpus: [-1]", "line 6"),
        ("10.0.0.2", "10.0.0.2:22", "line 2: .* not a host name"),
        ("ben", "-oBad", "line 12"),
        ("username: ben", "shared_envs: {'A B': c}", "no variable's name"),
    ],
)
def test_a_bad_resource_spec_is_refused(read, old, new, said):
    with pytest.raises(BadInput, match=said):
        read(SPEC.replace(old, new))


def test_shared_envs_expand_variables_and_nothing_else():
    env = {"A": "$V/x:${V}", "B": "$A $(echo no) `no` 'q\" \\", "C": "~/lib", "D": ""}
    script = activation(SSHConfig(python_venv="V=venv # comment", env=env))
    shown = subprocess.run(
        ["bash", "-c", f"{script} && printenv A B C D"],
        env={"HOME": "/home/ana", "PATH": os.defpath},
        capture_output=True,
        text=True,
    )
    expected = ["venv/x:venv", "venv/x:venv $(echo no) `no` 'q\" \\", "/home/ana/lib", ""]
    assert shown.stdout.splitlines() == expected
    failing = activation(SSHConfig(python_venv="false", env=env))
    assert subprocess.run(["bash", "-c", failing]).returncode == 1


@pytest.mark.parametrize("env", [{}, {"A": "b"}])
@pytest.mark.parametrize("strict", ["set -e", "trap 'exit $?' ERR"])
@pytest.mark.parametrize(("venv", "status"), [("false; true", 0), ("true; (exit 7)", 7)])
def test_only_the_last_command_of_python_venv_can_fail_a_job(env, strict, venv, status):
    script = activation(SSHConfig(python_venv=venv, env=env))
    assert subprocess.run(["bash", "-c", f"{strict}\n{script}\ntrue"]).returncode == status


SAMPLE_SLOTS = {
    "bare-addresses.txt": [None, None],
    "bare-fqdn.txt": [None] * 4,
    "colon-counts.txt": [2, 2],
    "deepspeed-uneven.txt": [8, 2, 4, 1],
    "openmpi-docs-mixed.txt": [None, 2],
    "openmpi-max-slots.txt": [2, 1],
    "docs-docker.yml": [2, 2, 2],
    **{name: [2] for name in ("example.yml", "r0.yml", "r5.yml")},
    **{name: [2, 2] for name in ("r1.yml", "r6.yml")},
    **{name: [1] for name in ("r2.yml", "r7.yml")},
    "r4.yml": [2, 1],
}


@pytest.mark.parametrize("path", samples("autodist", "hostfiles"))
def test_samples(path):
    assert [host.slots for host in read_hosts(path, print)] == SAMPLE_SLOTS[path.name]
