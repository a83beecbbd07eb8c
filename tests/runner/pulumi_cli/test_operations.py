import asyncio
import os
import socket
import subprocess
from unittest import mock

import pytest

from runner.progress import Progress
from runner.pulumi_cli import operations
from runner.pulumi_cli.project import StackIsLocked

FAILED = """\
Updating (dev):
 +  aws:ec2:Vpc net creating (0s) error: it went wrong
Diagnostics:
  pulumi:pulumi:Stack (muster-dev):
    gpu: 2 x g6.8xlarge
    warning: No `ttl` is set.
    error: update failed

  aws:ec2:Vpc (net):
    error: 1 error occurred:
    \t* creating EC2 VPC: VpcLimitExceeded

Resources:
    + 3 created
"""


def test_only_pulumis_errors_are_passed_on():
    said = operations.complaint(FAILED.splitlines())
    assert said == "error: 1 error occurred:\n* creating EC2 VPC: VpcLimitExceeded"


def is_broken(host, pid, force):
    project = mock.Mock()
    locked = StackIsLocked("dev", f"  file:///x.json: created by me@{host} (pid {pid}) at noon")
    try:
        asyncio.run(operations.break_lock(project, "dev", locked, force, Progress()))
    except StackIsLocked:
        project.run.assert_not_called()
        return False
    project.run.assert_called_once_with("cancel", "--yes", stack="dev")
    return True


@pytest.mark.parametrize("force", [False, True])
def test_another_machines_lock_is_broken_only_by_force(force):
    assert is_broken("elsewhere", os.getpid(), force) == force


def test_a_lock_whose_pid_has_passed_to_another_program_is_broken():
    assert is_broken(socket.gethostname(), os.getpid(), force=False)


def test_a_pulumi_that_is_running_here_keeps_its_lock_even_against_force(tmp_path, monkeypatch):
    monkeypatch.setattr(operations, "_HOLDER_TIMEOUT", 1)
    (tmp_path / "pulumi").symlink_to("/bin/sh")
    with subprocess.Popen([tmp_path / "pulumi", "-c", "read x"], stdin=subprocess.PIPE) as holder:
        assert not is_broken(socket.gethostname(), holder.pid, force=True)
