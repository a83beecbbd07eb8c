import os
import subprocess
import sys

import pytest

from tests.rig.paths import ROOT, caller_path

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "examples" / "allreduce.py"
LOSE_A_RANK = f"""
import runpy
example = runpy.run_path({str(SCRIPT)!r})
example["report"]("MPI", example["contribution"](0), 0.0)
"""


def mpirun(count, *arguments, **env):
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", str(count)]
    return subprocess.run(
        ["mpirun", *options, sys.executable, *arguments],
        env=os.environ | {"PATH": caller_path()} | env,
        capture_output=True,
        text=True,
    )


def test_three_ranks_agree_on_the_sum():
    done = mpirun(3, SCRIPT)
    assert done.returncode == 0, done.stderr
    assert "MPI all-reduce over 3 ranks is correct" in done.stdout
    assert all(f"rank {rank} of 3" in done.stdout for rank in range(3))


def test_a_wrong_sum_fails():
    done = mpirun(2, "-c", LOSE_A_RANK)
    assert done.returncode == 1
    assert "wrong values" in done.stderr


def test_ranks_that_mpi_did_not_connect_fail():
    done = mpirun(1, SCRIPT, WORLD_SIZE="4")
    assert done.returncode == 1
    assert "4 processes were started, but MPI sees 1" in done.stderr
