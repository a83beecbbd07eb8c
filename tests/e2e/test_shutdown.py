"""systemd stops a session by sending TERM, and then HUP, to every process in it."""

import signal
import time

import pytest

from infra.model.errors import BadInput
from runner.node import processes
from tests.e2e.drills import await_text

pytestmark = pytest.mark.slow

SAVER = """
    terms = []
    signal.signal(signal.SIGTERM, lambda *_: terms.append(1))
    print("up", os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT"))
    while not terms:
        time.sleep(0.02)
    time.sleep(1.5)
    Path("saved").write_text(f"after {len(terms)} TERM")
"""


def shut_down(drill, handle, supervisor_lags=0):
    pids = sorted(each.pid for each in drill.job_processes())
    supervisor = drill.supervisor(0, handle)
    processes.send([supervisor], signal.SIGSTOP)  # so that none gets ahead of the signals
    for signum in (signal.SIGTERM, signal.SIGHUP):
        processes.send(pids, signum)
    time.sleep(supervisor_lags)
    processes.send([supervisor], signal.SIGCONT)
    outcome = drill.finish(handle)
    assert (outcome.exit_code, outcome.failure.cause) == (125, "shutdown")


@pytest.mark.parametrize(
    "keys",
    [{"launcher": "torchrun"}, {"run": "python3 main.py; touch never"}],
    ids=["torchrun", "under a shell"],
)
def test_the_program_gets_term_once_and_its_checkpoint_is_stored(
    loopback_hosts, drill_on, tmp_path, keys
):
    drill = drill_on(loopback_hosts(1))
    handle = drill.launch(SAVER, grace="20s", **keys)
    await_text(handle, "] up")
    shut_down(drill, handle)
    stored = {file.name: file.read_text() for file in handle.fetch(tmp_path / "out")}
    assert stored == {"saved": "after 1 TERM"}
    assert "] up 60" in handle.text()  # longer than a shutdown's 45 s, for the job's own torchrun


def test_a_program_that_exits_with_0_at_once_has_not_succeeded(loopback_hosts, drill_on):
    drill = drill_on(loopback_hosts(1))
    script = "signal.signal(signal.SIGTERM, lambda *_: os._exit(0)); print('up'); time.sleep(99)"
    handle = drill.launch(script)
    await_text(handle, "] up")
    shut_down(drill, handle, supervisor_lags=0.5)


def test_a_file_that_the_signal_cut_short_is_not_restored(loopback_hosts, drill_on):
    drill = drill_on(loopback_hosts(1))
    script = """
        with open("model.pt", "wb", buffering=0) as file:
            file.write(b"half")
            time.sleep(1.2)
            print("up")
            time.sleep(99)
    """
    handle = drill.launch(script)
    await_text(handle, "] up")
    shut_down(drill, handle)
    with pytest.raises(BadInput, match=r"Unfinished: model\.pt"):
        drill.launch(script, resume=handle.id)
