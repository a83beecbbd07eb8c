"""The hook that each Python of a rank loads."""

import os
import subprocess
import sys

import pytest

from runner.node.paths import CODE


@pytest.mark.parametrize(
    ("words", "is_refused"),
    [
        ("./torchrun train.py", True),
        ("./deepspeed --num_gpus 2 train.py", True),
        ("./accelerate launch train.py", True),
        ("-u -W ignore -m torch.distributed.run --standalone train.py", True),
        ("-m accelerate.commands.launch", True),
        ("./accelerate env", False),
        ("train.py torchrun", False),
        ("train.py accelerate launch", False),
    ],
)
def test_a_launcher_inside_another_is_refused_and_its_name_as_an_argument_is_not(
    words, is_refused, tmp_path
):
    for name in ("torchrun", "deepspeed", "accelerate", "train.py"):
        (tmp_path / name).touch()
    env = {"PYTHONPATH": str(CODE / "bin/hooks"), "MUSTER_RANK": "0", "MUSTER_LAUNCHER": "env"}
    result = subprocess.run(
        [sys.executable, *words.split()], cwd=tmp_path, env=os.environ | env, capture_output=True
    )
    assert (result.returncode, b"is a launcher itself" in result.stderr) == (
        2 * is_refused,
        is_refused,
    )
