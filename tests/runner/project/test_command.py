import os
import subprocess
import sys

import pytest

from tests.rig.paths import ROOT


def muster(*words, cwd=ROOT, env=None, options=()):
    env = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    argv = [sys.executable, *options, "-m", "muster", *words]
    return subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True, check=True)


@pytest.mark.parametrize(
    "words", [["--help"], ["--version"], ["up", "--help"], ["stack-name", "-x"]]
)
def test_the_quick_commands_load_nothing_heavy(words):
    lines = muster(*words, options=["-X", "importtime"]).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in lines}
    assert "click" in loaded
    assert not loaded & {"boto3", "asyncssh", "pydantic", "pulumi"}


def test_it_runs_in_a_folder_that_has_its_own_infra_and_runner(tmp_path):
    for name in ("infra", "runner"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong one')")
    assert muster("stack-name", "main", cwd=tmp_path).stdout.startswith("br-main-")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("muster rea", "plain,reap"),
        ("muster up --from d", "plain,dev"),
        ("muster logs -s l", "plain,local"),
    ],
)
def test_completion(typed, offered):
    code = "import sys; from muster.__main__ import main; sys.argv[0] = 'muster'; main()"
    env = {"_MUSTER_COMPLETE": "bash_complete", "COMP_WORDS": typed}
    env |= {"COMP_CWORD": str(len(typed.split()) - 1)}
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, capture_output=True)
    assert done.stdout.decode().split() == [offered]


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_each_shell_has_a_script(shell):
    assert f"_MUSTER_COMPLETE={shell}_complete" in muster("completion", shell).stdout
