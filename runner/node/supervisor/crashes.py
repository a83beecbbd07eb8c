"""Reads the uncaught exceptions that `hooks/sitecustomize.py` has recorded."""

from __future__ import annotations

import json
from contextlib import suppress

from ..causes import Crash
from ..paths import AttemptDir

_MOST_BYTES = 1 << 20


def of_rank(paths: AttemptDir, rank: int) -> list[Crash]:
    """The last that its processes died of, in the order of their deaths."""
    found = []
    with suppress(OSError), (paths.run.crashes / str(rank)).open("rb") as file:
        file.seek(max(file.seek(0, 2) - _MOST_BYTES, 0))
        for line in file:
            with suppress(ValueError):  # it may be cut short
                found.append(Crash(**json.loads(line)))
    return found
