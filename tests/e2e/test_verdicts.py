"""Fault drills: each gives the right verdict and exit status, and leaves no process."""

import io
import os
import signal

import pytest

from runner import LabelledOutput
from tests.e2e.drills import await_text, kill, lines_of, parent_of
from tests.rig import wait_for

pytestmark = pytest.mark.slow

COLLECTIVE = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")

    def straggle():
        time.sleep(1000)

    for step in range(10**6):
        if (RANK, step) == (2, 3):
            {fault}
        dist.all_reduce(torch.ones(1))
        print("step", step)
"""


def test_a_rank_that_raises_is_blamed_and_not_the_peers_that_it_broke(drill):
    # It is slow to exit, so the others die of it first.
    fault = "import atexit; atexit.register(time.sleep, 1); dist.destroy_process_group(); 1 / 0"
    outcome, log = drill.run(COLLECTIVE.format(fault=fault), launcher="torchrun")
    failure = outcome.failure
    assert (outcome.exit_code, failure.node, failure.rank, failure.cause) == (
        1,
        "node1",
        2,
        "exception",
    )
    assert failure.excerpt.startswith("Traceback")
    assert "ZeroDivisionError" in failure.excerpt
    assert outcome.report().endswith("Ranks 0-1, 3 ended only because of that.")
    assert lines_of(log, 2)[:3] == ["step 0", "step 1", "step 2"]


def test_a_hang_in_a_collective_points_at_the_odd_rank(drill):
    # The clock starts at once, so something must be written while torch is imported.
    talker = """
    import threading
    loaded = threading.Event()
    def talk():
        while not loaded.wait(0.5):
            print("loading")
    threading.Thread(target=talk, daemon=True).start()"""
    script = talker + COLLECTIVE.format(fault="straggle()").replace(
        "    for step", "    loaded.set()\n    for step"
    )
    outcome, _ = drill.run(script, hang_timeout="4s")
    assert (outcome.exit_code, outcome.failure.cause) == (124, "hang")
    odd, _, rest = outcome.report().partition("Ranks 0-1, 3:")
    assert "Rank 2 (the odd one out):" in odd
    assert "in straggle" in odd
    assert "in all_reduce" in rest


@pytest.mark.parametrize(
    ("fault", "exit_code", "cause"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "signal"),
        ("import ctypes; ctypes.string_at(0)", 139, "signal"),
        ("sys.exit(42)", 42, "exit"),
        ("bytearray(1 << 60)", 1, "host_oom"),
        ("os.killpg(0, signal.SIGKILL)", 137, "signal"),
    ],
)
def test_how_a_rank_died(drill, fault, exit_code, cause):
    outcome, log = drill.run(f"print('last words', end='')\nif RANK == 1: {fault}\ntime.sleep(100)")
    assert (outcome.exit_code, outcome.failure.rank, outcome.failure.cause) == (exit_code, 1, cause)
    assert "last words" in lines_of(log, 1)


def test_dump_leaves_the_job_running(drill):
    handle = drill.launch("def hold():\n    print('in')\n    until('go')\nhold()")
    await_text(handle, "] in", 4)
    stacks = handle.dump()
    assert sorted(stacks) == [0, 1, 2, 3]
    assert all("in hold" in text for text in stacks.values())
    drill.release("go")
    assert drill.finish(handle).succeeded


def test_cancel_ends_stubborn_children_and_no_other_job(drill):
    stubborn = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.run("setsid env -i sleep 1000 &", shell=True)
        subprocess.Popen(["sleep", "1000"], start_new_session=True)
        print("up", os.environ["MASTER_PORT"])
        time.sleep(1000)
    """
    doomed = drill.launch(stubborn, nproc_per_node=1, grace="1s")
    bystander = drill.launch(
        "print('up', os.environ['MASTER_PORT']); until('go')", nproc_per_node=1
    )
    for handle in (doomed, bystander):
        await_text(handle, "up", 2)
    assert lines_of(doomed.text(), 0) != lines_of(bystander.text(), 0)
    outcome = doomed.cancel()
    assert (outcome.state, outcome.exit_code, outcome.failure) == ("cancelled", 130, None)
    assert not [each for each in drill.job_processes() if "sleep 1000" in each.command]
    drill.release("go")
    assert drill.finish(bystander).succeeded


def test_term_gives_time_to_checkpoint(drill, tmp_path):
    script = """
        def save(*_):
            time.sleep(RANK / 2)
            (OUT / f"saved{RANK}").write_text("whole")
            sys.exit(143)
        signal.signal(signal.SIGTERM, save)
        print("up")
        time.sleep(100)
    """
    handle = drill.launch(script, grace="20s", launcher="mpi")
    await_text(handle, "] up", 4)
    assert handle.cancel().state == "cancelled"
    assert [file.name for file in handle.fetch(tmp_path / "out")] == [f"saved{n}" for n in range(4)]
    drill.assert_clean()


@pytest.mark.parametrize(
    ("script", "keys", "exit_code"),
    [
        ("until('go'); sys.exit(5) if RANK == 3 else time.sleep(100)", {}, 5),
        ("time.sleep(100)", {"timeout": "2s"}, 124),
    ],
)
def test_with_no_runner_attached_the_nodes_stop_by_themselves(drill, script, keys, exit_code):
    job_id = drill.launch(script, **keys).id
    drill.cluster.close()
    drill.release("go")
    drill.assert_clean()
    with drill.open() as cluster:
        assert [(job.id, job.state, job.exit_code) for job in cluster.jobs()] == [
            (job_id, "failed", exit_code)
        ]


@pytest.mark.parametrize("node", [0, 1])
@pytest.mark.parametrize("guardian_too", [False, True])
def test_a_killed_supervisor(drill, node, guardian_too):
    script = (
        "subprocess.Popen(['sleep', '1000'], start_new_session=True); print('up'); time.sleep(1000)"
    )
    handle = drill.launch(script, lost_after="60s")
    await_text(handle, "] up", 4)
    supervisor = drill.supervisor(node, handle)
    kill(*([parent_of(supervisor)] if guardian_too else []), supervisor)
    outcome = drill.finish(handle)
    assert (outcome.exit_code, outcome.failure.cause, outcome.failure.node) == (
        125,
        "supervisor",
        f"node{node}",
    )
    assert handle.text().count("] up") == 4
    assert drill.run(run=["true"])[0].succeeded


def test_a_shutdown_sends_term_and_flushes(drill, tmp_path):
    script = """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit((OUT / str(RANK)).touch()))
        print("up")
        time.sleep(100)
    """
    handle = drill.launch(script)
    await_text(handle, "] up", 4)
    os.kill(drill.supervisor(1, handle), signal.SIGTERM)
    outcome = drill.finish(handle)
    assert (outcome.exit_code, outcome.failure.cause) == (125, "shutdown")
    assert len(handle.fetch(tmp_path / "out")) == 4


@pytest.mark.parametrize(("node", "attached"), [(1, True), (0, False)])
def test_a_node_that_vanishes(drill, node, attached):
    handle = drill.launch("print('up'); time.sleep(1000)", lost_after="3s")
    await_text(handle, "] up", 4)
    drill.hosts.kill(node)
    if not attached:
        drill.cluster.close()
        drill.assert_clean()
        drill.cluster = drill.open()
        handle = drill.cluster.job(handle.id)
    outcome = drill.finish(handle)
    assert (outcome.exit_code, outcome.failure.cause, outcome.failure.node) == (
        125,
        "node_lost",
        f"node{node}",
    )
    assert handle.text().count("] up") == 4


def test_a_partition_that_heals_stops_nothing_and_one_that_lasts_stops_both_sides(
    isolated_hosts, drill_on
):
    drill = drill_on(isolated_hosts(2, slots=1))
    ticking = """
        for tick in range(1000):
            print("tick", tick)
            time.sleep(0.25)
            if (HOME / "go").exists():
                break
    """
    brief = drill.launch(ticking, lost_after="15s")
    await_text(brief, "tick 0", 2)
    drill.hosts.partition(0, 1)
    seen = len(lines_of(brief.text(), 1))
    await_text(brief, f"tick {seen + 28}", 2)  # long enough for their connection to be given up
    drill.hosts.heal()
    await_text(brief, f"tick {seen + 64}", 2)  # and past `lost_after`
    drill.release("go")
    assert drill.finish(brief).succeeded

    lasting = drill.launch("print('up'); time.sleep(1000)", lost_after="3s")
    await_text(lasting, "] up", 2)
    drill.hosts.partition(0, 1)
    assert drill.finish(lasting).failure.cause == "node_lost"


def test_a_full_disk(isolated_hosts, drill_on):
    drill = drill_on(isolated_hosts(2, slots=1, home_mb=40))
    script = """
        if RANK == 1:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            with open(Path(os.environ["MUSTER_SCRATCH_DIR"], "big"), "wb", buffering=0) as file:
                try:
                    while True:
                        file.write(bytes(4096))
                finally:
                    print(*(f"line {n}" for n in range(5000)), sep="\\n")
        time.sleep(1000)
    """
    outcome, log = drill.run(script, restarts=1, grace="30s")
    assert (outcome.failure.cause, outcome.failure.node, outcome.attempts) == (
        "disk_full",
        drill.hosts[1].name,
        1,
    )
    assert outcome.exit_code in (1, 125)
    assert [line for line in lines_of(log, 1) if line.startswith("line")] == [
        f"line {n}" for n in range(5000)
    ]
    assert drill.run(run=["true"])[0].succeeded


def test_binary_output_a_huge_line_and_progress_bars(drill):
    script = """
        write = sys.stdout.buffer.write
        if RANK == 0:
            write(bytes(range(256)).replace(b"\\n", b"").replace(b"\\r", b"") + b"\\n")
        elif RANK == 1:
            for percent in range(101):
                write(b"\\r%d%%" % percent); sys.stdout.flush()
            write(b"\\n")
        elif RANK == 2:
            for _ in range(100):
                write(b"x" * 1_000_000)
    """
    handle = drill.launch(script)
    live = {rank: io.BytesIO() for rank in range(3)}
    assert handle.wait(LabelledOutput(live[2], ranks=[2])).succeeded
    for rank in (0, 1):
        handle.logs(LabelledOutput(live[rank], ranks=[rank]))
    every_byte = bytes(range(256)).replace(b"\n", b"").replace(b"\r", b"")
    assert live[0].getvalue() == b"[node0 rank 0] " + every_byte + b"\n"
    assert live[1].getvalue() == b"[node0 rank 1] 100%\n"
    assert live[2].getvalue() == b"[node1 rank 2] " + b"x" * 100_000_000 + b"\n"
    wait_for(lambda: not drill.job_processes(), "the job to be gone")
