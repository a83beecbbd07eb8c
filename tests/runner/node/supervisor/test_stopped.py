import subprocess
import sys

import pytest

from tests.rig.paths import ROOT

WATCHING = """
import os, signal, sys, time
from runner.node.supervisor.stopped import StopWatcher
if (child := os.fork()) == 0:
    exec(sys.argv[1])
    os._exit(0)
watcher = StopWatcher(child, 0.5)
print(os.waitstatus_to_exitcode(watcher.wait()), watcher.has_killed)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("child", "expected"),
    [("time.sleep(2.5)", "0 False"), ("os.kill(os.getpid(), signal.SIGSTOP)", "-9 True")],
)
def test_a_stopped_child_is_killed_and_a_slow_one_is_not(child, expected):
    words = [sys.executable, "-c", WATCHING, child]
    assert subprocess.check_output(words, cwd=ROOT, text=True, timeout=30).strip() == expected
