"""Which output files are being written, and which a process may have died in the middle of."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

from .crew import Crew
from .outputs import SETTLE, scan


class Writes:
    def __init__(self, crew: Crew, folder: Path) -> None:
        self._crew = crew
        self._folder = folder
        self._last_open: set[str] = set()
        self.unfinished: set[str] = set()

    def sample(self) -> None:
        """Notes which files are open, as that cannot be asked once a process is dead."""
        with suppress(OSError):
            if os.listdir(self._folder):
                self._last_open = self._crew.being_written()

    def unsafe(self) -> set[str]:
        return self._crew.being_written() | self._last_open | self.unfinished

    def process_died(self, since_last_sample: bool) -> None:
        """One that we killed was sampled just before. Any other may have opened a file since."""
        recent = self._just_written() if since_last_sample else set()
        self.unfinished |= (self._last_open | recent) - self._crew.being_written()

    def everything_died(self) -> None:
        self.unfinished = self._crew.being_written() | self._just_written()

    def _just_written(self) -> set[str]:
        # A rename moves the change time past the last write, which shows that the writer finished.
        return {
            name
            for name, seen in scan(self._folder).items()
            if time.time() - seen.st_mtime < 2 * SETTLE and seen.st_ctime_ns == seen.st_mtime_ns
        }
