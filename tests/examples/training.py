"""Judging a run of examples/train.py against one undisturbed process."""

import functools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.rig.paths import ROOT

TRAIN = ROOT / "examples" / "train.py"
DEFAULT_STEPS = 40
TOLERANCE = 1e-4
"""The most by which any weight may differ. Ranks add the same float32 numbers in another order."""


def losses(output):
    """Step -> loss, from output whose lines may carry labels."""
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)", output)}


def assert_loss_falls(output):
    values = list(losses(output).values())
    assert len(values) >= 10, output
    assert max(values[-3:]) < values[0] - 1, output


@functools.cache
def reference_weights(steps=DEFAULT_STEPS):
    import torch

    env = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, TRAIN, "--steps", str(steps), "--out", out]
        subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)
        return torch.load(Path(out, "final.pt"))


def distance_from_reference(final, steps=DEFAULT_STEPS):
    import torch

    weights, reference = torch.load(final), reference_weights(steps)
    assert weights.keys() == reference.keys()
    differences = [(weights[name] - reference[name]).abs().max() for name in reference]
    return torch.stack(differences).max().item()


def assert_matches_reference(final, steps=DEFAULT_STEPS):
    """`final` is the path of a run's final.pt."""
    distance = distance_from_reference(final, steps)
    assert distance <= TOLERANCE, f"a weight differs from the one-process run's by {distance:g}"
