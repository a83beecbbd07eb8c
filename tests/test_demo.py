"""`make demo` in a fresh copy of the project, installed once for all these tests."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.examples.training import assert_loss_falls
from tests.rig import processes
from tests.rig.paths import ROOT, SYSTEM_PATH, TOOLS, VENV
from tests.rig.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

IS_ROOT = os.getuid() == 0 and sys.platform == "linux"
USER_ID = 61234
# The accounts exist for one command alone, so the machine gains no user and root's home is safe.
AS_ACCOUNT = 'mount --bind "$0" /etc/passwd && exec setpriv --clear-groups "$@"'


class Clone:
    def __init__(self, folder):
        self.folder = folder
        self.root = folder / "my clone"
        self.home = folder / "home"
        self.home.mkdir()
        listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
            if (ROOT / name).is_file():
                (self.root / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, self.root / name)
        self.stack_file = (self.root / "Pulumi.local.yaml").read_text()
        if IS_ROOT:
            self._add_accounts()

    def _add_accounts(self):
        others = re.sub(r"(?m)^root:.*\n", "", Path("/etc/passwd").read_text())
        (self.folder / "passwd").write_text(
            f"root:x:0:0::{self.home}:/bin/bash\n"
            f"ordinary:x:{USER_ID}:{USER_ID}::{self.home}:/bin/sh\n{others}"
        )
        subprocess.run(["chown", "-R", f"{USER_ID}:{USER_ID}", self.folder], check=True)

    def environment(self):
        dropped = ("PULUMI_", "MUSTER_", "MAKE", "MAMBA_", "XDG_", "VIRTUAL_ENV", "PYTHONPATH")
        dropped += ("TMPDIR", "USER", "LOGNAME")
        env = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
        ours = (str(VENV / "bin"), str(TOOLS / "bin"))
        path = ":".join(each for each in env["PATH"].split(":") if each not in ours)
        return env | {"HOME": str(self.home), "PATH": SYSTEM_PATH if IS_ROOT else path}

    @contextmanager
    def demo(self, as_root=False, ends_within=800):
        command = ["make", "demo"]
        if IS_ROOT:
            account = 0 if as_root else USER_ID
            identity = [self.folder / "passwd", f"--reuid={account}", f"--regid={account}"]
            command = ["unshare", "--mount", "sh", "-c", AS_ACCOUNT, *identity, *command]
        with (self.folder / "output").open("w") as output:
            make = subprocess.Popen(
                command,
                cwd=self.root,
                env=self.environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            yield make
            make.wait(ends_within)
            wait_for(lambda: not self.processes(), f"the demo's processes to end:\n{self.output()}")
        finally:
            processes.kill_all(self.processes)
            make.wait()
        assert not list(self.root.glob(".demo/muster/local/*/*"))
        assert not (self.home / ".pulumi").exists()
        assert (self.root / "Pulumi.local.yaml").read_text() == self.stack_file
        assert re.search(r"- +\d+ deleted", self.output()), self.output()

    def output(self):
        return (self.folder / "output").read_text(errors="replace")

    def processes(self):
        mark = f"{self.folder}/"
        return [
            each
            for each in processes.live()
            if mark in each.command or mark in processes.read(each.pid, "environ")
        ]

    @contextmanager
    def training_replaced_by(self, code):
        script = self.root / "examples" / "train.py"
        original = script.read_text()
        script.write_text(code)
        try:
            yield
        finally:
            script.write_text(original)


@pytest.fixture(scope="module")
def clone():
    # Not under pytest's own folder, which only its owner can enter.
    with tempfile.TemporaryDirectory(prefix="demo-", dir="/tmp") as folder:
        yield Clone(Path(folder).resolve())


def assert_succeeded(make, output):
    assert make.returncode == 0, output
    assert "with 4 x cpu" in output
    assert_loss_falls(output)
    assert "MPI all-reduce over 4 ranks is correct" in output
    assert re.search(r"The demo took \d+ s", output)
    assert "launch --stack dev" in output


def test_an_ordinary_user_installs_and_runs_the_demo(clone):
    with clone.demo() as make:
        pass
    assert_succeeded(make, clone.output())
    packages = next(clone.root.glob(".venv/lib/python*/site-packages"))
    assert list(packages.glob("pulumi/__pycache__/*.pyc"))
    source = "".join(path.read_text() for path in clone.root.glob("infra/**/*.py"))
    services = set(re.findall(r"\baws\.([a-z0-9]+)\.[A-Z]", source))
    compiled = {path.parent.name for path in packages.glob("pulumi_aws/*/__pycache__")}
    assert "ec2" in services
    assert services <= compiled
    assert list(clone.root.glob("infra/__pycache__/*.pyc"))
    assert not [*packages.glob("pytest*"), *packages.glob("nvidia*")]


@pytest.mark.skipif(not IS_ROOT, reason="needs root on Linux")
def test_root_runs_the_demo(clone):
    with clone.demo(as_root=True) as make:
        pass
    assert_succeeded(make, clone.output())


def test_a_failed_job_fails_the_demo_and_the_cluster_still_goes(clone):
    failing = "raise SystemExit(' '.join(['on', 'purpose']))"
    with clone.training_replaced_by(failing), clone.demo(IS_ROOT) as make:
        pass
    assert make.returncode != 0
    assert "on purpose" in clone.output()
    assert "The demo did not finish" in clone.output()
    assert "allreduce.yaml" not in clone.output()


def test_an_interrupted_demo_still_destroys_the_cluster(clone):
    waiting = "import time; print('now', 'waiting', flush=True); time.sleep(600)"
    with clone.training_replaced_by(waiting), clone.demo(IS_ROOT, ends_within=90) as make:
        wait_for(lambda: "now waiting" in clone.output() or make.poll() is not None, timeout=600)
        assert make.poll() is None, clone.output()
        os.killpg(make.pid, signal.SIGINT)
    assert "The demo did not finish (status 130)" in clone.output()
    assert "was cancelled" in clone.output()
    assert "RuntimeError" not in clone.output()
