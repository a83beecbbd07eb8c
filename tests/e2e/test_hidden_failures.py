"""A crash is never a success, and the verdict gives its real reason, whatever wraps it."""

import json
import os
from pathlib import Path

import pytest

from tests.e2e.drills import lines_of

pytestmark = pytest.mark.slow
ONE = {"nodes": 1, "nproc_per_node": 1}


@pytest.mark.parametrize(
    "run",
    [
        "python main.py\necho done",
        "python main.py 2>&1 | tee log >/dev/null",
        "# train\nmain.py & wait",
    ],
)
def test_a_crash_in_a_string_fails_the_job_with_its_traceback(drill, run):
    outcome, log = drill.run("1 / 0", run=run, **ONE)
    assert (outcome.state, outcome.failure.cause, outcome.exit_code) == ("failed", "exception", 1)
    assert 'File "main.py"' in outcome.report()
    assert outcome.failure.excerpt.endswith("ZeroDivisionError: division by zero")
    assert "done" not in log


@pytest.mark.parametrize(
    ("script", "run", "cause"),
    [
        ("1 / 0", "python main.py || true", None),
        ("1 / 0", "python main.py || true; sleep 2; echo on; false", "exit"),
        ("import multiprocessing as m; m.Process(target=lambda: 1 / 0).start()", "main.py", None),
    ],
)
def test_a_crash_that_the_script_passes_over_is_named_and_not_blamed(drill, script, run, cause):
    outcome, _ = drill.run(script, run=run, **ONE)
    assert (outcome.failure and outcome.failure.cause) == cause
    assert "died of an uncaught exception" in outcome.report()
    assert "ZeroDivisionError" in outcome.report()


def test_what_was_handled_long_before_is_not_blamed_and_the_job_restarts(drill):
    script = """
        import traceback
        try:
            open("/dev/full", "wb", buffering=0).write(b"x")
        except OSError:
            traceback.print_exc()
        sys.exit(3)
    """
    outcome, _ = drill.run(script, restarts=1, **ONE)
    assert (outcome.failure.cause, outcome.exit_code, outcome.attempts) == ("exit", 3, 2)


def test_under_accelerate_the_ranks_own_error_is_the_cause(drill):
    script = """
        if RANK == 1:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        time.sleep(1000)
    """
    run = "accelerate launch --multi_gpu --num_processes 2 --main_process_port $MASTER_PORT main.py"
    outcome, log = drill.run(script, run=run, launcher="shell", nodes=1)
    assert outcome.failure.cause == "gpu_oom", log
    assert "made rank 1" in outcome.report()
    assert "ChildFailedError" not in outcome.report()


def test_under_a_python_wrapper_too(drill):
    wrapper = "import subprocess; subprocess.run(['python3', 'main.py'], check=True)"
    outcome, _ = drill.run("raise MemoryError", run=["python3", "-c", wrapper], **ONE)
    assert outcome.failure.cause == "host_oom"
    assert "CalledProcessError" not in outcome.report()


def test_a_launcher_that_a_script_starts_inside_another_is_refused(drill):
    (drill.workdir / "go.sh").write_text("torchrun --standalone main.py\n")
    outcome, log = drill.run("print('a world of one')", run=["bash", "go.sh"], nproc_per_node=None)
    assert outcome.exit_code == 2
    assert "--launcher shell" in outcome.report()
    assert "a world of one" not in log


def test_a_secret_is_masked_however_it_is_printed(drill, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3c\"r'e\\t-é-value")
    script = """
        import json, urllib.parse
        token = os.environ["TOKEN"]
        print({"a": token}, json.dumps(token), json.dumps(token, ensure_ascii=False))
        print(urllib.parse.quote(token, safe=""))
        file = open(f"run-{token}.bin", "w")
        subprocess.run([sys.executable, "-c", "import os; raise KeyError(os.environ['TOKEN'])"])
        time.sleep(0.7)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    outcome, log = drill.run(script, secrets=["TOKEN"], **ONE)
    assert lines_of(log, 0)[:2] == ["{'a': '***'} \"***\" \"***\"", "***"]
    assert "run-***.bin" in log
    records = Path(os.environ["MUSTER_HOME"]).glob("store/*/jobs/*/[ors]*/**/*.json")
    shown = [log, outcome.report(), json.dumps(outcome.model_dump()), *map(Path.read_text, records)]
    assert [text for text in shown if "s3c" in text] == []


def test_the_verdict_says_that_a_missing_file_was_not_sent(drill):
    (drill.workdir / ".gitignore").write_text("data/\n")
    (drill.workdir / "data").mkdir()
    (drill.workdir / "data" / "labels.json").write_text("{}")
    outcome, _ = drill.run("open('data/labels.json')", **ONE)
    assert "data/labels.json was not sent" in outcome.report()
    assert "add `!data/labels.json` to .musterignore" in outcome.report()


def test_nor_is_it_blamed_for_a_last_word_on_stderr_or_on_a_rank_that_was_stopped(drill):
    script = """
        import traceback
        try:
            open("/dev/full", "wb", buffering=0).write(b"x")
        except OSError:
            traceback.print_exc()
        time.sleep(1.8)
        print("step 1")
        time.sleep(1000 if RANK else 0.5)
        sys.exit("The loss is not a number.")
    """
    outcome, _ = drill.run(script, nodes=1, nproc_per_node=2)
    assert (outcome.failure.cause, outcome.followers, outcome.others) == ("exit", [1], [])


def test_after_nccls_watchdog_the_absent_rank_is_named_and_its_stack_shown(drill):
    script = """
        def stuck_in_the_loader():
            time.sleep(1000)
        stuck_in_the_loader() if RANK else time.sleep(0.5)
        print("  what():  Watchdog caught collective operation timeout", file=sys.stderr)
        os.abort()
    """
    outcome, _ = drill.run(script, nproc_per_node=1)
    assert "Rank 0 gave up waiting for rank 1 on node1" in outcome.report()
    assert "stuck_in_the_loader" in outcome.report()
