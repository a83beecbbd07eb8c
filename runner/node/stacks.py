"""Asks each rank's Python where it is, through the hook in `hooks/sitecustomize.py`."""

from __future__ import annotations

import signal
import time

from . import disk, processes
from .paths import AttemptDir


def speakers(parents: dict[int, int], ranks: dict[int, str]) -> set[int]:
    """Of the Python processes in `ranks`, the outermost of each rank that is not a launcher."""
    below = {pid: processes.family(parents, [pid]) & ranks.keys() - {pid} for pid in ranks}
    # A process whose children have other ranks only started them, as accelerate does.
    working = {pid for pid in ranks if all(ranks[child] == ranks[pid] for child in below[pid])}
    return working - {child for pid in working for child in below[pid]}


def collect(paths: AttemptDir) -> dict[str, str]:
    """Rank → faulthandler's dump."""
    members = processes.tree(processes.marker_of(paths))
    ranks = {}
    for file in paths.run.stacks.iterdir():
        rank, _, digits = file.name.rpartition(".")
        if int(digits) in members:
            ranks[int(digits)] = rank
    chosen = {pid: paths.run.stacks / f"{ranks[pid]}.{pid}" for pid in speakers(members, ranks)}
    starts = {pid: file.stat().st_size for pid, file in chosen.items()}
    processes.send(chosen, signal.SIGURG)
    give_up = time.monotonic() + 5
    while time.monotonic() < give_up:
        answered = all(file.stat().st_size > starts[pid] for pid, file in chosen.items())
        time.sleep(0.1)  # a dump is many small writes
        if answered:
            break
    return {
        ranks[pid]: disk.read_range(file, starts[pid], 64_000).decode(errors="replace")
        for pid, file in chosen.items()
    }
