"""Today's code ends a job whose released supervisor and guardian are both gone."""

import os
import signal
from contextlib import suppress

import pytest

from tests.upgrade.history import CONFIGS, Stack
from tests.upgrade.released import ReleasedProject

pytestmark = pytest.mark.slow


def test_what_it_had_not_yet_stored_is_kept():
    with ReleasedProject() as project:
        stack = Stack(project, "local")
        project.configure("local", CONFIGS["local"])
        project.up("local")
        job = stack.run("launch", "--detach", *stack.job("running")).stdout.strip()
        stack.reached("running-0")
        project.upgrade()
        doomed = [each.pid for each in project.processes() if each.name != "sshd"]
        for signum in (signal.SIGSTOP, signal.SIGKILL):  # so that none sees another die
            for pid in doomed:
                with suppress(ProcessLookupError):
                    os.kill(pid, signum)
        (output,) = project.muster_home.glob(f"**/.muster/nodes/*/jobs/{job}/output")
        (output / "late").write_text("unsent")
        os.utime(output / "late", (1e9, 1e9))
        os.utime(output / "before-0", (1e9, 1e9))

        outcome = stack.json("wait", job, check=False)
        assert (outcome["state"], outcome["failure"]["cause"]) == ("failed", "supervisor")
        assert stack.outputs(job) == {
            "before-0": (b"before 0\n", False),
            "late": (b"unsent", False),
        }
        assert "before 50" in stack.run("logs", job).stdout
