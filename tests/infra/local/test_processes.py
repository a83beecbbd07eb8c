import os
import shutil
import subprocess

import pytest

from infra.local import lifecycle, processes, servers
from infra.local.processes import ProcessEntry
from tests.rig.waiting import wait_for

from .nodes import is_alive, kill_listener, listener

ATTEMPT = ".muster/nodes/cpu-0/jobs/job/attempt-0"
SUPERVISOR = """
import fcntl, os, signal, sys, time

def flush(*_):
    time.sleep(0.3)
    open(sys.argv[2], "w").close()
    os._exit(0)

if os.fork():
    os._exit(0)
os.setsid()
signal.signal(signal.SIGTERM, flush if sys.argv[2] != "stubborn" else signal.SIG_IGN)
file = open(sys.argv[1], "w")
fcntl.flock(file, fcntl.LOCK_EX)
print(os.getpid(), file=file, flush=True)
time.sleep(600)
"""


@pytest.fixture(params=["native", "not Linux"])
def system(request, monkeypatch):
    if request.param != "native":
        monkeypatch.setattr(processes, "_LINUX", False)


def start_supervisor(nodes, server, on_term):
    (server.home / ATTEMPT).mkdir(parents=True)
    (server.home / "supervisor.py").write_text(SUPERVISOR)
    nodes.run(server, f"python supervisor.py {ATTEMPT}/supervisor.pid {on_term} &>/dev/null")
    return wait_for(lambda: processes.read_pid(server.home / ATTEMPT / "supervisor.pid"))


def test_descendants_belong_with_a_marked_or_known_process():
    table = [
        ProcessEntry(4, 3, False),
        ProcessEntry(3, 2, False),
        ProcessEntry(2, 1, True),
        ProcessEntry(5, 1, False),
    ]
    assert processes.belonging(table, set()) == {2, 3, 4}
    assert processes.belonging(table, {5, 6}) == {2, 3, 4, 5}


@pytest.mark.slow
def test_a_supervisor_gets_time_to_flush(nodes, tmp_path):
    pid = start_supervisor(nodes, nodes.running()[0], tmp_path / "flushed")
    lifecycle.destroy(nodes.directory)
    assert (tmp_path / "flushed").exists()
    assert not is_alive(pid)
    assert not nodes.directory.exists()


@pytest.mark.slow
def test_a_supervisor_that_ignores_term_is_killed(nodes, monkeypatch):
    monkeypatch.setattr(processes, "SUPERVISOR_GRACE", 0.2)
    pid = start_supervisor(nodes, nodes.running()[0], "stubborn")
    servers.remove(nodes.directory, "cpu-0")
    assert not is_alive(pid)


@pytest.mark.slow
def test_a_stranger_with_a_recorded_pid_is_spared(nodes):
    server = nodes.running()[0]
    kill_listener(server)
    (server.home / ATTEMPT).mkdir(parents=True)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        for file in (server.home / ATTEMPT / "supervisor.pid", server.home.parent / "sshd.pid"):
            file.write_text(str(stranger.pid))
        lifecycle.destroy(nodes.directory)
    assert stranger.returncode == 0


@pytest.mark.slow
@pytest.mark.usefixtures("system")
def test_removal_ends_sessions_and_daemons_of_that_node_alone(make_nodes):
    nodes = make_nodes(parent="Application Support")
    doomed, spared = nodes.running()
    daemon = "python -c 'import time; time.sleep(600)' &>/dev/null & echo $!"
    ours, theirs = int(nodes.run(doomed, daemon)), int(nodes.run(spared, daemon))
    unmarked = [*nodes.client(doomed), "127.0.0.1", "echo $$; exec env -i sleep 600"]
    idle = [*nodes.client(doomed), "-W", f"127.0.0.1:{spared.port}", "127.0.0.1"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(unmarked, **pipes) as session, subprocess.Popen(idle, **pipes) as tunnel:
        sleeper = int(session.stdout.readline())
        assert tunnel.stdout.readline().startswith(b"SSH-")
        kill_listener(doomed)
        servers.remove(nodes.directory, doomed.name)
        assert (session.wait(30), tunnel.wait(30)) == (255, 255)
    assert [is_alive(pid) for pid in (ours, sleeper, theirs)] == [False, False, True]


@pytest.mark.slow
@pytest.mark.usefixtures("system")
def test_destroying_finds_the_servers_after_their_folder_was_deleted(nodes):
    pids = [listener(server) for server in nodes.running()]
    shutil.rmtree(nodes.directory)
    lifecycle.destroy(nodes.directory)
    assert not any(map(is_alive, pids))


def test_deleting_a_home_follows_no_link(tmp_path):
    (tmp_path / "outside").mkdir(mode=0o755)
    (tmp_path / "home" / "cache" / "inner").mkdir(parents=True)
    (tmp_path / "home" / "link").symlink_to(tmp_path / "outside")
    (tmp_path / "home" / "cache").chmod(0o500)
    before = (tmp_path / "outside").stat().st_mode
    servers.delete_folder(tmp_path / "home")
    assert os.listdir(tmp_path) == ["outside"]
    assert (tmp_path / "outside").stat().st_mode == before
