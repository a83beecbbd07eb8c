"""The everyday commands as a user types them: on their own machines, a local stack and AWS."""

import json
import os
import re
import signal
import socket
from pathlib import Path

import pytest

from runner import Cluster
from tests import rig
from tests.rig import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hosts():
    with rig.LoopbackHosts(3, slots=2) as made:
        yield made


def tour(project, flags, homes):
    """Every command once. `homes` has each node's name and home, the chief first."""
    env = {"MUSTER_HOME": project.muster_home}

    def muster(command, *args, check=True, **options):
        return project.runner(command, *flags, *args, check=check, env=env, **options)

    chief, *_, last = homes
    assert muster("exec", "--", "echo", "a  b").stdout == f"[{','.join(homes)}] a  b\n"

    (project.root / "notes").write_text("text")
    sent = json.loads(muster("put", "--json", "notes", "in/").stdout)
    assert {c["node"]: c["path"] for c in sent} == {n: f"{h}/in/notes" for n, h in homes.items()}
    assert last in muster("get", "--on", last, "in/notes", "out").stdout
    assert os.listdir(project.root / "out") == [last]
    assert (project.root / "out" / last / "notes").read_text() == "text"

    assert muster("ssh", input="echo $HOME").stdout.endswith(f"{homes[chief]}\n")
    words = ["sh", "-c", 'echo "$HOME $0"; exit 7', "a  $b"]
    remote = muster("ssh", last, "--", *words, check=False)
    assert (remote.returncode, remote.stdout) == (7, f"{homes[last]} a  $b\n")

    config = project.folder / "for my editor"
    config.write_text(muster("ssh-config").stdout)
    assert re.findall(r"^Host (.*)", config.read_text(), re.M) == list(homes)
    assert re.findall("StrictHostKeyChecking (.*)", config.read_text()) == ["yes"] * len(homes)
    editor = project.run("ssh", "-F", config, last, "echo $HOME", check=True)
    assert editor.stdout == f"{homes[last]}\n"

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        forward = project.spawn_runner("forward", *flags, "--on", last, f"0:{port}", env=env)
        local = int(re.match(r"127\.0\.0\.1:(\d+)", forward.stdout.readline())[1])
        server.accept()[0].close()  # it checked that something listens
        with socket.create_connection(("127.0.0.1", local)) as client, server.accept()[0] as far:
            client.sendall(b"!")
            assert far.recv(1) == b"!"
            forward.send_signal(signal.SIGINT)
            assert forward.wait(60) == 130
        assert forward.stderr.read().strip() == ""

    checked = muster("doctor", "--json", check=False)
    report = json.loads(checked.stdout)
    assert checked.returncode == (0 if report["ok"] else 125)
    assert [each["node"] for each in report["nodes"]] == list(homes)
    return config, {f["check"] for f in report["findings"] if f["status"] == "problem"} - {"disk"}


def test_on_the_users_own_machines(project, hosts):
    _, problems = tour(project, hosts.args, {node.name: node.home for node in hosts})
    assert problems == set()
    listed = project.runner("hostfile", *hosts.args, "--format", "mpich", "--on", "node2,chief")
    assert listed.stdout == "node0:2\nnode2:2\n"
    ran = project.runner("exec", *hosts.args, "--json", "--on", "node1", "echo hi; exit 4")
    assert json.loads(ran.stdout) == [
        {"node": "node1", "exit_code": 4, "stdout": "hi\n", "stderr": "", "error": None}
    ]


def homes_of(project, stack, monkeypatch):
    project.activate(monkeypatch)
    with Cluster.from_stack(stack) as cluster:
        return {each.node.name: each.stdout.strip() for each in cluster.run("echo $HOME")}


def test_on_a_local_stack(project, monkeypatch):
    project.configure("local")
    project.up("local")
    _, problems = tour(project, ["--stack", "local"], homes_of(project, "local", monkeypatch))
    assert problems == set()
    (key,) = (project.muster_home / "ssh").glob("key-*")
    assert key.stat().st_mode & 0o777 == 0o600


def test_through_a_gateway_on_aws(cloud, cloud_project, monkeypatch):
    project = cloud_project
    project.muster_home = project.folder / "Application Support"
    project.configure("dev", {"access": "gateway"})
    project.up("dev")
    homes = homes_of(project, "dev", monkeypatch)
    (gateway,) = [node for node in cloud.nodes() if str(node.home) not in homes.values()]
    config, problems = tour(project, ["--stack", "dev"], homes)
    assert problems >= {"gpus", "efa"}  # simulated nodes have neither
    assert not problems & {"ssh", "boot", "network", "clocks", "versions"}

    name = next(iter(homes))
    (node,) = [each for each in cloud.nodes() if each.home == Path(homes[name])]
    for impostor in (node, gateway):
        impostor.new_host_key()
        logins = impostor.connections()
        refused = project.run("ssh", "-F", config, name, "true")
        assert "Host key verification failed" in refused.stderr
        with Cluster.from_stack("dev") as cluster:
            assert "not the one pinned" in cluster.run("true", on=name)[0].error
        assert impostor.connections() == logins


def test_exec_reports_each_node_and_exits_as_the_first_that_failed(project, loopback_hosts):
    hosts = loopback_hosts(3)
    hosts.kill(2)
    script = "echo same; [[ $HOME = */node0/* ]] || { echo bad >&2; exit 3; }"
    result = project.runner("exec", *hosts.args, script)
    assert (result.returncode, result.stdout) == (3, "[node0,node1] same\n")
    for line in ("[node1] bad", "error: Cannot reach node2", "exit 0: node0", "exit 3: node1"):
        assert line in result.stderr
    doctor = project.runner("doctor", *hosts.args)
    assert doctor.returncode == 125
    assert re.search(r"problem +ssh +node2: Cannot reach it", doctor.stdout)
    assert re.search(r"ok +network", doctor.stdout)


def test_exec_passes_bytes_that_are_not_text(project, hosts):
    odd = os.fsdecode(b"\xff\xc3 '")
    words = ["--env", f"V={odd}", "--", "sh", "-c", 'printf "%s|%s" "$V" "$0"', odd]
    result = project.runner("exec", *hosts.args, "--on", "node1", *words, text=False)
    assert result.stdout == b"[node1] \xff\xc3 '|\xff\xc3 '\n"


@pytest.mark.parametrize(
    ("ending", "status"), [("SIGINT", 130), ("SIGTERM", 130), ("SIGKILL", -9), ("head", 141)]
)
def test_however_exec_ends_it_leaves_no_process(project, hosts, ending, status):
    script = "(setsid sleep 600 &>/dev/null &); while echo tick; do sleep 0.02; done"
    runner = project.spawn_runner("exec", *hosts.args, "--stream", script)
    wait_for(lambda: sum(each.command == "sleep 600" for each in hosts.processes()) == 3)
    runner.stdout.close() if ending == "head" else runner.send_signal(getattr(signal, ending))
    assert runner.wait(60) == status
    assert runner.stderr.read().strip() == ""
    wait_for(lambda: not hosts.processes())


@pytest.mark.parametrize(
    ("words", "saying"),
    [
        (["forward", "0.0.0.0:80:80"], "Only 127.0.0.1"),
        (["ssh", "nodee1"], "Did you mean 'node1'"),
        (["put", "no-such-file"], "No such file"),
    ],
)
def test_bad_input_gets_one_message(project, hosts, words, saying):
    result = project.runner(words[0], *hosts.args, *words[1:])
    assert (result.returncode, result.stdout) == (2, "")
    assert saying in result.stderr
    assert "Traceback" not in result.stderr
