"""Which files were renamed into place, and so are whole however recently they were written.

File times cannot tell, since a rename usually falls in the same clock tick as the last write.
Linux's inotify can. Elsewhere no file is known to have been renamed.
"""

from __future__ import annotations

import os
import struct
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path

_CLOSE_WRITE, _MOVED_TO, _CREATE, _IS_FOLDER = 0x8, 0x80, 0x100, 0x4000_0000
_EVENT = struct.Struct("iIII")
_REMEMBERED = 20_000


class RenameWatcher:
    """An inotify watch on a folder, which remembers the last renames and writes."""

    def __init__(self, folder: Path) -> None:
        self._root = str(folder)
        self._folders: dict[int, str] = {}
        self._history: deque[tuple[str, bool]] = deque(maxlen=_REMEMBERED)
        self.descriptor = -1

    def start(self) -> bool:
        if sys.platform == "linux":
            with suppress(ImportError):
                import ctypes

                self._libc = ctypes.CDLL(None)
                self.descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
                self._watch(self._root)
        return self.descriptor >= 0

    def read(self) -> None:
        with suppress(BlockingIOError):
            while self.descriptor >= 0:
                data, at = os.read(self.descriptor, 1 << 16), 0
                while at < len(data):
                    watch, kind, _, size = _EVENT.unpack_from(data, at)
                    at += _EVENT.size + size
                    name = os.fsdecode(data[at - size : at].rstrip(b"\0"))
                    if name and watch in self._folders:
                        self._note(os.path.join(self._folders[watch], name), kind)

    def whole(self, names: set[str]) -> set[str]:
        """Those that were renamed, alone or with their folder, and not written to after that."""
        self.read()
        last = {path: (place, renamed) for place, (path, renamed) in enumerate(self._history)}

        def is_whole(name: str) -> bool:
            path = Path(self._root, name)
            return max(last.get(str(each), (-1, False)) for each in (path, *path.parents))[1]

        return set(filter(is_whole, names))

    def _note(self, path: str, kind: int) -> None:
        if kind & _IS_FOLDER:
            self._watch(path)
        if kind & (_MOVED_TO | _CLOSE_WRITE):  # a death closes what was being written
            self._history.append((path, bool(kind & _MOVED_TO)))

    def _watch(self, top: str) -> None:
        for folder, _, _ in os.walk(top):
            kinds = _CLOSE_WRITE | _MOVED_TO | _CREATE
            watch = self._libc.inotify_add_watch(self.descriptor, os.fsencode(folder), kinds)
            self._folders[watch] = folder
