"""Observes which of a job's files setup reads, and which of its folders it lists."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from .. import inotify


class ReadObserver:
    """Uses inotify, and elsewhere access times. Paths begin with `./`, as in a code listing."""

    def __init__(self, root: Path, files: Collection[str], folders: Collection[str]) -> None:
        self._root, self._paths = str(root), {*files, *folders}
        self._seen: set[str] | None = set()
        self._inotify = inotify.Inotify()
        kinds = inotify.OPEN | inotify.ACCESS
        self._is_watching = all(self._inotify.watch(f"{root}/{each}", kinds) for each in folders)
        if not self._is_watching:
            self._inotify.close()
            self._clear_access_times(root)

    def poll(self) -> None:
        """Call it often, since the kernel keeps only so many events."""
        for folder, name, kinds in self._inotify.events():
            is_listing = kinds & inotify.IS_FOLDER and kinds & inotify.ACCESS and not name
            if kinds & inotify.OVERFLOW:
                self._seen = None
            elif self._seen is not None and (is_listing or not kinds & inotify.IS_FOLDER):
                self._seen.add(folder[len(self._root) + 1 :] + f"/{name}" * bool(name))

    def finish(self) -> set[str] | None:
        """What was read or listed. None if that could not be observed."""
        self.poll()
        self._inotify.close()
        if self._seen is None or self._is_watching:
            return self._seen and self._seen & self._paths
        return {path for path in self._paths if self._was_accessed(f"{self._root}/{path}")}

    def _clear_access_times(self, root: Path) -> None:
        (probe := root.with_name("probe")).write_text("x")
        for path in (str(probe), *(f"{root}/{each}" for each in self._paths)):
            os.utime(path, ns=(0, os.stat(path).st_mtime_ns))
        probe.read_text()
        os.listdir(root)
        if not (self._was_accessed(probe) and self._was_accessed(root)):  # mounted `noatime`
            self._seen = None
        os.utime(root, ns=(0, root.stat().st_mtime_ns))

    @staticmethod
    def _was_accessed(path: str | Path) -> bool:
        with suppress(OSError):
            return os.stat(path).st_atime_ns > 0
        return True
