"""Turns pieces of many ranks' output into whole lines, each labelled with where it came from."""

import sys
import threading
import time
import zlib
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import BinaryIO, Protocol

from runner.node.logformat import NO_RANK, STDOUT, Frame

_LONGEST_HELD = 1 << 20
_HELD_FOR = 1.0
_COLOURS = (36, 32, 33, 35, 34, 96, 92, 93, 95, 94)

_Source = tuple[str, int, int]


class Output(Protocol):
    """Where a job's output goes. Calls come from worker threads, in order for any one node."""

    def write(self, node: str, frames: Iterable[Frame]) -> None: ...

    def flush(self, final: bool) -> None:
        """Called about once a second, and with `final` when an attempt's output has ended."""


class _Screen:
    """One destination, and whose unfinished line is showing on it."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.open_line: _Source | None = None

    def put(self, data: bytes) -> None:
        with suppress(OSError):  # a reader that went away must not end the job
            view = memoryview(data)
            while view:
                view = view[self.file.write(view) :]
            self.file.flush()


class _TextAsBytes:
    """A notebook's streams have no `buffer`."""

    def __init__(self, name: str) -> None:
        self._stream = getattr(sys, name)

    def write(self, data: memoryview) -> int:
        self._stream.write(bytes(data).decode(errors="replace"))
        return len(data)

    def flush(self) -> None:
        self._stream.flush()


def _standard(name: str) -> BinaryIO:
    return getattr(getattr(sys, name), "buffer", None) or _TextAsBytes(name)  # type: ignore[return-value]


class LabelledOutput:
    """Writes `[node rank N] line`. Bytes pass unchanged, and memory does not grow with a line."""

    def __init__(
        self,
        stdout: BinaryIO | None = None,
        stderr: BinaryIO | None = None,
        *,
        ranks: Collection[int] | None = None,
        colour: bool = False,
    ) -> None:
        self._out = _Screen(stdout or _standard("stdout"))
        self._err = (
            self._out if stdout and stderr is stdout else _Screen(stderr or _standard("stderr"))
        )
        self._ranks = ranks
        self._colour = colour
        self._held: dict[_Source, tuple[bytes, float]] = {}
        self._lock = threading.Lock()

    def write(self, node: str, frames: Iterable[Frame]) -> None:
        with self._lock:
            for stream, rank, data in frames:
                if self._ranks is None or rank in self._ranks:
                    self._take((node, rank, stream), data)

    def flush(self, final: bool) -> None:
        with self._lock:
            for source, (data, since) in list(self._held.items()):
                # Only a progress bar is shown unfinished: another rank would cut a line in two.
                if final or (data[:1] == b"\r" and time.monotonic() - since >= _HELD_FOR):
                    del self._held[source]
                    self._show(source, data)
            for screen in (self._out, self._err):
                if final and screen.open_line:
                    screen.put(b"\n")
                    screen.open_line = None

    def _take(self, source: _Source, data: bytes) -> None:
        held, since = self._held.pop(source, (b"", time.monotonic()))
        data = held + data
        # A carriage return stays with what follows it, which may be a newline.
        cut = (
            len(data)
            if len(data) > _LONGEST_HELD
            else max(data.rfind(b"\n") + 1, data.rfind(b"\r"))
        )
        if cut:
            self._show(source, data[:cut])
        if cut < len(data):
            self._held[source] = (data[cut:], time.monotonic() if cut else since)

    def _show(self, source: _Source, data: bytes) -> None:
        screen = self._out if source[2] == STDOUT else self._err
        label = self._label(source)
        whole = data.endswith(b"\n")
        text = (data[:-1] if whole else data).replace(b"\n", b"\n" + label)
        if b"\r" in text:
            text = (text + b"\n" * whole).replace(b"\r", b"\r" + label)
            text = text.replace(b"\r" + label + b"\n", b"\r\n")
        elif whole:
            text += b"\n"
        if screen.open_line != source:
            text = (b"\n" if screen.open_line else b"") + label + text
        screen.open_line = None if whole else source
        screen.put(text)

    def _label(self, source: _Source) -> bytes:
        node, rank, _ = source
        label = f"[{node}]" if rank == NO_RANK else f"[{node} rank {rank}]"
        if self._colour:
            shade = _COLOURS[
                (zlib.crc32(node.encode()) if rank == NO_RANK else rank) % len(_COLOURS)
            ]
            label = f"\x1b[{shade}m{label}\x1b[0m"
        return f"{label} ".encode()
