"""Running jobs on test hosts through the library, and checking what every drill must leave true."""

import os
import re
import signal
import textwrap
from pathlib import Path

from runner import Cluster, Job
from runner.node.supervisor import guardian
from tests.rig import wait_for

PRELUDE = """\
import os, signal, subprocess, sys, time
from pathlib import Path
RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["MUSTER_ATTEMPT"])
OUT, HOME = Path(os.environ["MUSTER_OUTPUT_DIR"]), Path.home()

def until(name):
    while not (HOME / name).exists():
        time.sleep(0.02)
"""


class Drill:
    def __init__(self, hosts, folder):
        self.hosts = hosts
        self.workdir = folder / "code"
        self.workdir.mkdir(exist_ok=True)
        self.cluster = self.open()

    def open(self):
        return Cluster.from_hosts(self.hosts.hostfile, ssh_config=self.hosts.ssh_config)

    def job(self, script=None, **keys):
        if script is not None:
            (self.workdir / "main.py").write_text(PRELUDE + textwrap.dedent(script))
            keys.setdefault("run", ["main.py"])
        return Job(**{"launcher": "env", "workdir": self.workdir, "grace": "2s", **keys})

    def launch(self, script=None, resume=None, **keys):
        return self.cluster.launch(self.job(script, **keys), resume=resume)

    def run(self, script=None, **keys):
        """The outcome and the labelled log."""
        handle = self.launch(script, **keys)
        return self.finish(handle), handle.text()

    def finish(self, handle):
        outcome = handle.wait()
        self.assert_clean()
        return outcome

    def release(self, name):
        """Lets `until(name)` return on every node."""
        for node in self.hosts:
            (node.home / name).touch()

    def job_processes(self, node=None):
        found = self.hosts.processes(node)
        return [p for p in found if p.name == guardian.NAME or "bytes.fromhex" not in p.command]

    def assert_clean(self):
        wait_for(lambda: not self.job_processes(), "the job's processes to be gone", timeout=20)
        for node in self.hosts:
            for log in node.home.glob(".muster/nodes/*/jobs/*/*/supervisor.log"):
                assert log.read_text() == ""

    def supervisor(self, node, handle):
        pattern = f".muster/nodes/*/jobs/{handle.id}/attempt-*/supervisor.pid"
        return int(max(self.hosts[node].home.glob(pattern)).read_text())


def await_text(handle, text, count=1):
    wait_for(lambda: handle.text().count(text) >= count, f"{count} x {text!r} in the log")


def lines_of(log, rank):
    return re.findall(rf"^\[\S+ rank {rank}\] (.*)$", log, re.M)


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def kill(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
