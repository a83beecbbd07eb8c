import subprocess

import pytest

from tests.rig import LoopbackHosts, processes, wait_for

pytestmark = pytest.mark.slow
DAEMON = "(env -i setsid sleep 600 >/dev/null 2>&1 &)"


@pytest.fixture(scope="module")
def hosts():
    with LoopbackHosts(2, slots=2, sshd_options={"MaxSessions": 3}) as made:
        yield made


def test_each_node_has_its_own_home_and_our_python(hosts):
    assert hosts.hostfile.read_text() == "node0 slots=2\nnode1 slots=2\n"
    for node in hosts:
        result = hosts.ssh(node, "echo $HOME; pwd; bash -lc 'python -c \"import runner\"'")
        assert (result.returncode, result.stdout) == (0, f"{node.home}\n" * 2)
        assert "MaxSessions 3" in (node.folder / "sshd_config").read_text()


def test_killing_a_node_ends_its_daemons_and_no_others(hosts):
    for node in hosts:
        hosts.ssh(node, DAEMON)
    wait_for(lambda: [each.name for each in hosts.processes()] == ["sleep", "sleep"])
    doomed, spared = hosts.processes()
    hosts.kill(0)
    assert (processes.is_alive(doomed.pid), processes.is_alive(spared.pid)) == (False, True)
    assert "Connection refused" in hosts.ssh(0, "true").stderr
    hosts.start(0)
    assert hosts.ssh(0, "true").returncode == 0


@pytest.fixture
def echo(hosts):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(hosts.ssh_argv(0, "cat"), **pipes) as client:
        client.stdin.write(b"a")
        assert client.stdout.read(1) == b"a"
        yield client
        hosts.heal()


def test_a_cut_ends_connections_until_it_heals(hosts, echo):
    hosts.cut(0)
    assert echo.wait(30) == 255
    assert [hosts.ssh(node, "true").returncode for node in hosts] == [255, 0]
    hosts.heal(0)
    assert hosts.ssh(0, "true").returncode == 0


def test_a_silent_cut_holds_data_back_and_loses_none(hosts, echo):
    hosts.cut(silent=True)
    echo.stdin.write(b"b")
    with pytest.raises(subprocess.TimeoutExpired):
        hosts.ssh(0, "true", timeout=0.5)
    hosts.heal()
    assert echo.stdout.read(1) == b"b"


def test_dropped_handshakes_are_not_logins(hosts):
    before = hosts[1].connections()
    hosts.drop_handshakes(2, 1)
    assert [hosts.ssh(1, "true").returncode for _ in range(3)] == [255, 255, 0]
    assert hosts[1].connections() == before + 1


def test_a_swapped_host_key_is_noticed():
    with LoopbackHosts(1) as hosts:
        hosts[0].new_host_key()
        assert "Host key verification failed" in hosts.ssh(0, "true").stderr
