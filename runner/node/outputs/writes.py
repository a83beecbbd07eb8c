"""Which output files are being written, and which a process may have died in the middle of."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .mirror import SETTLE, scan
from .renames import RenameWatcher


class WriteTracker:
    """The output files that are open, and those that a process may have left unfinished."""

    def __init__(self, being_written: Callable[[], set[str]], folder: Path) -> None:
        self._being_written = being_written
        self._folder = folder
        # Two, since the last may have been taken between a death and our hearing of it.
        self._samples: deque[set[str]] = deque([set(), set()], maxlen=2)
        self._open_at_term: set[str] = set()
        self.unfinished: set[str] = set()
        self.renames = RenameWatcher(folder)

    def sample(self) -> None:
        """Notes which files are open, as that cannot be asked once a process is dead."""
        self._samples.append(self._open_now())

    def unsafe(self) -> set[str]:
        return self._being_written() | self._samples[-1] | self.unfinished

    def before_term(self) -> None:
        self._open_at_term = self._open_now()

    def died_of_term(self) -> None:
        """It may be a shell, whose children die a moment later, so no open file is trusted."""
        self.unfinished |= self._open_at_term

    def died_suddenly(self) -> None:
        """It may have opened a file since the last sample. What is still open is another's."""
        suspects = self._samples[0] | self._samples[1] | self._just_written()
        self.unfinished |= suspects - self.renames.whole(suspects) - self._being_written()

    def everything_died(self) -> None:
        self.unfinished |= self._being_written() | self._just_written()

    def _open_now(self) -> set[str]:
        with suppress(OSError):
            if os.listdir(self._folder):
                return self._being_written()
        return set()

    def _just_written(self) -> set[str]:
        # A rename moves the change time past the last write, which shows that the writer finished.
        return {
            name
            for name, seen in scan(self._folder).items()
            if time.time() - seen.st_mtime < 2 * SETTLE and seen.st_ctime_ns == seen.st_mtime_ns
        }
