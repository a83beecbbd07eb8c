"""Jobs outlive their runner and their nodes: following, restarts, and stored results."""

import itertools
import json
import os
import pty
import select
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from runner import BadInput, Cluster, ClusterError
from tests.e2e.drills import PRELUDE, await_text, lines_of
from tests.rig import wait_for

pytestmark = pytest.mark.slow

COUNTING = """
count = 0
while not (HOME / "go").exists():
    print(count); count += 1; time.sleep(0.01)
print("last", count)
"""


def assert_counted(log, ranks=range(4)):
    for rank in ranks:
        *numbers, last = lines_of(log, rank)
        assert numbers == [str(n) for n in range(int(last.removeprefix("last ")))]


@pytest.fixture
def launch(drill, project, monkeypatch):
    """Starts the real CLI on the drill's hosts, sharing its store with the library."""
    monkeypatch.setenv("MUSTER_HOME", str(project.muster_home))
    drill.cluster.close()
    drill.cluster = drill.open()

    def start(script, *flags, **options):
        (drill.workdir / "main.py").write_text(PRELUDE + script)
        words = ["launch", *drill.hosts.args, "--launcher=env", *flags, "main.py"]
        return project.spawn_runner(*words, cwd=drill.workdir, **options)

    return start


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGHUP])
def test_a_killed_runner_loses_neither_the_job_nor_a_line(drill, launch, project, signum):
    runner = launch(COUNTING)
    runner.stdout.readline()
    runner.send_signal(signum)
    runner.wait()
    (job,) = json.loads(project.runner("jobs", *drill.hosts.args, "--json").stdout)
    assert (job["state"], job["exit_code"]) == ("running", None)
    follower = project.spawn_runner("logs", "--follow", *drill.hosts.args)
    drill.release("go")
    assert_counted(follower.communicate()[0])
    assert project.runner("wait", job["id"][-6:], *drill.hosts.args).returncode == 0
    drill.assert_clean()


@pytest.mark.parametrize("silent", [False, True])
def test_following_resumes_after_the_network_is_cut(drill, launch, silent):
    runner = launch(COUNTING, "--lost-after=3s")
    first = runner.stdout.readline()
    drill.hosts.cut(silent=silent)
    while "No SSH contact" not in (said := runner.stderr.readline()):
        assert said
    threading.Timer(4, drill.hosts.heal).start()  # longer than `lost_after`
    threading.Timer(5, drill.release, ["go"]).start()
    assert_counted(first + runner.stdout.read())
    assert runner.wait(60) == 0
    assert "not affected" not in said
    assert "counts as lost after 3 s" in said


def signal_until_it_ends(runner, pause):
    give_up = time.monotonic() + 40
    for signum in itertools.cycle([signal.SIGINT, signal.SIGTERM]):
        if runner.poll() is not None:
            return
        assert time.monotonic() < give_up
        runner.send_signal(signum)
        time.sleep(pause)


@pytest.mark.parametrize("signals", ["INT", "TERM", "INT TERM", "without end"])
def test_off_a_terminal_any_signals_cancel(drill, launch, signals):
    script = "signal.signal(15, lambda *_: time.sleep(1.2) or os._exit(0)); print('up'); until('x')"
    runner = launch(script, "--nproc-per-node=1")
    runner.stdout.readline()
    if signals == "without end":
        signal_until_it_ends(runner, 0.002)
    else:
        for name in signals.split():
            runner.send_signal(signal.Signals[f"SIG{name}"])
    _, said = runner.communicate(timeout=40)
    assert (runner.returncode, "was cancelled" in said, "Traceback" in said) == (130, True, False)
    drill.assert_clean()


@pytest.mark.parametrize("sign", ["claims/*.json", "jobs/*/*/start.json"])
def test_signals_while_a_job_starts_leave_nothing_running(drill, launch, sign):
    runner = launch("until('x')")
    give_up = time.monotonic() + 40
    while not any(drill.hosts[0].home.glob(f".muster/nodes/*/{sign}")):
        assert time.monotonic() < give_up
        time.sleep(0.002)
    signal_until_it_ends(runner, 0.002)
    assert (runner.returncode, "Traceback" in runner.stderr.read()) == (130, False)
    assert {job.state for job in drill.cluster.jobs()} <= {"cancelled"}
    assert not [claim for n in drill.hosts for claim in n.home.glob(".muster/*/*/claims/*.json")]
    drill.assert_clean()


def test_lost_output_is_an_error_and_a_reader_that_leaves_stops_no_job(drill, launch, project):
    runner = launch("print('up'); until('go'); print('more')", "--nodes=1", "--nproc-per-node=1")
    follow = ["logs", "--follow", *drill.hosts.args]
    runner.stdout.readline()
    runner.stdout.close()
    runner.stderr.close()
    follower = project.spawn_runner(*follow)
    assert follower.stdout.readline().endswith("up\n")
    follower.stdout.close()
    assert (follower.wait(20), follower.stderr.read()) == (141, "")
    with open("/dev/full", "w") as full:
        for words in (follow, ["jobs", *drill.hosts.args], ["exec", *drill.hosts.args, "seq 9999"]):
            result = project.runner(*words, stdout=full, timeout=30)
            assert result.returncode == 125
            assert result.stderr.startswith("error: standard output: No space left on device")
        drill.release("go")
        assert runner.wait(40) == 0
        assert launch("print('up')", "--nodes=1", stdout=full).wait(40) == 125
    assert [job.state for job in drill.cluster.jobs()] == ["succeeded"] * 2


@pytest.mark.parametrize(
    ("answer", "exit_code", "state"), [(b"d\n", 0, "running"), (None, 130, "cancelled")]
)
def test_on_a_terminal_ctrl_c_asks(drill, launch, answer, exit_code, state):
    keyboard, terminal = pty.openpty()
    runner = launch("print('up'); until('go')", stdin=terminal, stdout=terminal, stderr=terminal)

    def read_until(text):
        seen = b""
        while text not in seen:
            assert select.select([keyboard], [], [], 60)[0], seen
            seen += os.read(keyboard, 4096)

    read_until(b" up")
    runner.send_signal(signal.SIGINT)
    read_until(b"[d]etach")
    os.write(keyboard, answer) if answer else runner.send_signal(signal.SIGINT)
    assert runner.wait(60) == exit_code
    assert drill.cluster.jobs()[0].state == state
    drill.release("go")


def test_of_two_launches_racing_for_the_nodes_exactly_one_wins(drill):
    job, results, gate = drill.job("until('go')"), [], threading.Barrier(2)

    def race():
        with drill.open() as cluster:
            cluster.wait_ready()
            gate.wait()
            try:
                results.append(cluster.launch(job).id)
            except ClusterError as error:
                results.append(error)

    racers = [threading.Thread(target=race) for _ in range(2)]
    [racer.start() for racer in racers]
    [racer.join() for racer in racers]
    (winner,), (refusal,) = (
        [r for r in results if isinstance(r, kind)] for kind in (str, ClusterError)
    )
    assert winner in refusal.message
    assert [job.id for job in drill.cluster.jobs()] == [winner]
    drill.release("go")
    assert drill.finish(drill.cluster.job(winner)).succeeded


def test_a_server_that_drops_handshakes_and_allows_one_channel(loopback_hosts, drill_on):
    hosts = loopback_hosts(2, slots=12, sshd_options={"MaxSessions": 1})
    hosts.drop_handshakes(3)
    outcome, log = drill_on(hosts).run(run="echo $RANK")
    assert outcome.succeeded
    assert [lines_of(log, rank) for rank in range(24)] == [[str(rank)] for rank in range(24)]


SHARDED = """
    print("found", *sorted(file.name for file in OUT.iterdir()))
    if ATTEMPT == 0:
        (OUT / f"shard{RANK}").write_text(str(RANK))
        torn = open(OUT / f"torn{RANK}", "w"); torn.write("half"); torn.flush()
        time.sleep(1000)
"""


def test_a_lost_node_is_replaced_and_only_whole_files_come_back(loopback_hosts, drill_on, tmp_path):
    drill = drill_on(loopback_hosts(3, slots=1))
    handle = drill.launch(SHARDED, nodes=2, restarts=1, lost_after="3s")
    stored = lambda: {file.name for file in handle.fetch(tmp_path / "early")}  # noqa: E731
    wait_for(lambda: {"shard0", "shard1"} <= stored(), "both shards to be stored")
    (drill.workdir / "main.py").write_text("raise SystemExit('the edit leaked into the restart')")
    drill.hosts.kill(0)
    drill.cluster.close()

    waiters = [drill.open(), drill.open()]
    outcomes = []
    threads = [
        threading.Thread(target=lambda c=c: outcomes.append(c.job(handle.id).wait()))
        for c in waiters
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert [(each.state, each.attempts) for each in outcomes] == [("succeeded", 2)] * 2, outcomes
    handle = waiters[0].job(handle.id)
    assert sorted(line for line in handle.text().splitlines() if "found shard" in line) == [
        "[node1 rank 0] found shard0 shard1",
        "[node2 rank 1] found shard0 shard1",
    ]
    assert handle.wait().attempts == 2
    [cluster.close() for cluster in waiters]
    drill.assert_clean()


@pytest.mark.parametrize(
    "on_term",
    [
        "lambda *_: (time.sleep(0.3), os._exit(1))",
        "lambda *_: globals().update(late=open(OUT / 'late', 'w'))",
    ],
)
def test_a_file_cut_short_under_a_shell_is_never_taken_for_whole(drill, tmp_path, on_term):
    script = f"""
        signal.signal(signal.SIGTERM, {on_term})
        (OUT / "whole").write_text("all of it")
        torn = open(OUT / "torn", "w")
        time.sleep(1.2)
        print("up")
        time.sleep(1000)
    """
    handle = drill.launch(script, run="main.py; true", nodes=1, nproc_per_node=1)
    await_text(handle, "] up")
    handle.cancel()
    fetched = {file.name for file in handle.fetch(tmp_path / "out")}
    assert fetched - {"late.partial"} == {"whole", "torn.partial"}


def test_a_sudden_death_keeps_what_was_renamed_into_place_and_nothing_half_written(drill, tmp_path):
    script = """
        (OUT / "aside").mkdir()
        for name in ("aside/shard", "draft", "reopened-draft"):
            (OUT / name).write_text("whole")
        for old, new in (("aside", "step-1"), ("draft", "weights"), ("reopened-draft", "reopened")):
            (OUT / old).rename(OUT / new)
        files = [open(OUT / name, "wb", buffering=0) for name in ("torn", "reopened")]
        [file.write(b"ha") for file in files]
        os.kill(os.getpid(), signal.SIGKILL)
    """
    handle = drill.launch(script, nodes=1, nproc_per_node=1)
    assert handle.wait().exit_code == 137
    fetched = {file.name for file in handle.fetch(tmp_path / "out")}
    assert fetched == {"shard", "weights", "torn.partial", "reopened.partial"}


def test_restarts_run_out_and_secrets_are_kept_only_until_then(drill, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret-value-1")
    home = os.environ["MUSTER_HOME"]
    script = "t = os.environ['TOKEN']; print(ATTEMPT, t, len(t)); until('go'); sys.exit(t)"
    handle = drill.launch(script, secrets=["TOKEN"], restarts=1, nproc_per_node=1)
    await_text(handle, "0 *** 14", 2)
    assert not [each for each in drill.hosts.processes() if "s3cret" in each.command]
    assert os.stat(f"{home}/secrets/{handle.id}.json").st_mode & 0o077 == 0
    monkeypatch.delenv("TOKEN")
    drill.release("go")
    outcome = drill.finish(handle)
    assert (outcome.state, outcome.attempts) == ("failed", 2)
    assert "1 *** 14" in handle.text()
    for root in (Path(home), *(node.home for node in drill.hosts)):
        assert not [
            file for file in root.rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()
        ]


def test_a_job_that_waits_for_a_restart_can_be_cancelled(drill):
    handle = drill.launch(run=["false"], restarts=3)
    wait_for(lambda: handle.info().waiting, "the first attempt to fail")
    assert (handle.cancel().state, handle.wait().attempts) == ("cancelled", 1)


def test_outputs_are_fetched_resumed_and_removed(drill, tmp_path):
    script = """
        if RANK == 0:
            (OUT / "step-1").mkdir()
            (OUT / "step-1" / "weights").write_bytes(bytes(5_000_000))
            (OUT / "step-1" / "weights").chmod(0o750)
            (OUT / "latest").symlink_to(OUT / "step-1")
            Path("beside.txt").write_text("kept")
    """
    first = drill.launch(script, name="first")
    assert drill.finish(first).succeeded
    assert "Kept 3 output files (4.8 MiB)" in first.wait().report()
    assert first.info().stored_bytes > 5_000_000

    second = drill.launch("print((OUT / 'latest' / 'weights').stat().st_size)", resume="first")
    assert drill.finish(second).succeeded
    assert [lines_of(second.text(), rank) for rank in range(4)] == [["5000000"]] * 4
    assert first.remove() > 5_000_000
    assert not list(drill.hosts[0].home.glob(f".muster/**/{first.id}"))
    with pytest.raises(BadInput, match="no job"):
        drill.cluster.job(first.id)

    with Cluster.from_store(f"{os.environ['MUSTER_HOME']}/store/_hosts") as store:
        store.job().fetch(tmp_path / "out")
    assert os.readlink(tmp_path / "out" / "latest") == "step-1"
    assert (tmp_path / "out" / "step-1" / "weights").stat().st_mode & 0o777 == 0o750


def test_a_reader_that_has_stalled_holds_up_neither_training_nor_its_restart(drill):
    drill.job("""
        print(*range(400_000), sep="\\n")
        (HOME / f"printed{ATTEMPT}").touch()
        sys.exit(RANK == 0 and ATTEMPT == 0)
    """)
    flags = ["--launcher=env", "--nodes=1", "--nproc-per-node=1", "--restarts=1", "main.py"]
    words = [sys.executable, "-m", "runner", "launch", *drill.hosts.args, *flags]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(words, cwd=drill.workdir, text=True, **pipes) as launch:
        try:
            wait_for((drill.hosts[0].home / "printed1").exists, "the second attempt", 60)
        finally:
            printed = launch.stdout.read()
    assert launch.returncode == 0
    # Our own notes share the pipe, and may land within a line.
    assert printed.count(" rank 0] ") >= 800_000 - 5
    assert printed.count("] 399999\n") == 2
