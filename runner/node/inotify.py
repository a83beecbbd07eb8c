"""Linux's inotify, which the standard library lacks."""

from __future__ import annotations

import os
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress

ACCESS, CLOSE_WRITE, OPEN, MOVED_TO, CREATE, DELETE_SELF = 0x1, 0x8, 0x20, 0x80, 0x100, 0x400
OVERFLOW, IS_FOLDER = 0x4000, 0x4000_0000
_EVENT = struct.Struct("iIII")


class Inotify:
    """Watches on folders. `descriptor` is negative where there is no inotify."""

    def __init__(self) -> None:
        self.descriptor = -1
        self.folders: dict[int, str] = {}
        if sys.platform == "linux":
            with suppress(ImportError):
                import ctypes

                self._libc = ctypes.CDLL(None)
                self.descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)

    def watch(self, folder: str, kinds: int) -> bool:
        if self.descriptor < 0:
            return False
        watch: int = self._libc.inotify_add_watch(self.descriptor, os.fsencode(folder), kinds)
        if watch >= 0:
            self.folders[watch] = folder
        return watch >= 0

    def events(self) -> Iterator[tuple[str, str, int]]:
        """Those that are waiting: the folder, the name in it if there is one, and the kinds."""
        with suppress(BlockingIOError):
            while self.descriptor >= 0:
                data, at = os.read(self.descriptor, 1 << 16), 0
                while at < len(data):
                    watch, kinds, _, size = _EVENT.unpack_from(data, at)
                    at += _EVENT.size + size
                    name = os.fsdecode(data[at - size : at].rstrip(b"\0"))
                    yield self.folders.get(watch, ""), name, kinds
                    if kinds & DELETE_SELF:
                        self.folders.pop(watch, None)

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
        self.descriptor = -1
