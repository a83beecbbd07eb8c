"""Files for the importers to read: our own, and other projects' where those are at hand."""

from pathlib import Path

import pytest

from tests.rig.paths import ROOT

SAMPLES = ROOT.parent / "shared" / "samples"
OWN = Path(__file__).parent / "data"

needs_samples = [
    pytest.mark.may_skip,
    pytest.mark.skipif(not SAMPLES.is_dir(), reason="no samples beside the repository"),
]


def samples(*folders):
    """Parameters for a test, which is skipped where there are no samples."""
    found = [path for folder in folders for path in sorted((SAMPLES / folder).glob("*"))]
    return [pytest.param(path, id=path.name, marks=needs_samples) for path in found or [SAMPLES]]


def noted(imported, *words):
    return any(all(word in note for word in words) for note in imported.notes)
