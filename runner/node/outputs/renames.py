"""Which files were renamed into place, and so are whole however recently they were written.

File times cannot tell, since a rename usually falls in the same clock tick as the last write.
Linux's inotify can. Elsewhere no file is known to have been renamed.
"""

from __future__ import annotations

import itertools
import os
import struct
import sys
import threading
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

from . import naming

_CLOSE_WRITE, _MOVED_TO, _CREATE, _IS_FOLDER = 0x8, 0x80, 0x100, 0x4000_0000
_EVENT = struct.Struct("iIII")
_DELETE_SELF = 0x400
_REMEMBERED = 20_000
_MOST_FOLDERS = 2_000
"""Watches are a resource of the whole account, which the job may want too."""


class RenameWatcher:
    """An inotify watch on a folder, which remembers the last renames and writes."""

    def __init__(self, folder: Path) -> None:
        self._root = str(folder)
        self._folders: dict[int, str] = {}
        self._last: OrderedDict[str, tuple[int, bool]] = OrderedDict()
        self._order, self._lock = itertools.count(), threading.Lock()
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
        with self._lock, suppress(BlockingIOError):
            while self.descriptor >= 0:
                data, at = os.read(self.descriptor, 1 << 16), 0
                while at < len(data):
                    watch, kind, _, size = _EVENT.unpack_from(data, at)
                    at += _EVENT.size + size
                    name = os.fsdecode(data[at - size : at].rstrip(b"\0"))
                    if name and watch in self._folders:
                        self._note(os.path.join(self._folders[watch], name), kind)
                    elif kind & _DELETE_SELF:
                        self._folders.pop(watch, None)

    def is_whole(self, name: str) -> bool:
        """Whether it was renamed, alone or with its folder, and not written to after that."""
        self.read()
        path = Path(self._root, name)
        with self._lock:
            return max(self._last.get(str(each), (-1, False)) for each in (path, *path.parents))[1]

    def _note(self, path: str, kind: int) -> None:
        if kind & _IS_FOLDER:
            self._watch(path)
        if kind & (_MOVED_TO | _CLOSE_WRITE):  # a death closes what was being written
            self._last.pop(path, None)
            self._last[path] = (next(self._order), bool(kind & _MOVED_TO))
            if len(self._last) > _REMEMBERED:
                self._last.popitem(last=False)

    def _watch(self, top: str) -> None:
        for folder, below, _ in os.walk(top):
            if len(self._folders) >= _MOST_FOLDERS or naming.is_dataset(folder[len(self._root) :]):
                below.clear()
                continue
            kinds = _CLOSE_WRITE | _MOVED_TO | _CREATE | _DELETE_SELF
            watch = self._libc.inotify_add_watch(self.descriptor, os.fsencode(folder), kinds)
            self._folders[watch] = folder
