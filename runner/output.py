"""Turns pieces of many ranks' output into whole lines, each labelled with where it came from."""

import os
import re
import select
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
_LINE_END = re.compile(rb"\r*\n")
_REDRAW = re.compile(rb"\r(?=[^\r\n])")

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
        self.gone = False

    def put(self, data: bytes) -> None:
        view = memoryview(data)
        try:
            while not self.gone:
                try:
                    view = view[self.file.write(view) or 0 :]
                    if not view:
                        return self.file.flush()
                except BlockingIOError as error:  # another program may make our pipe non-blocking
                    view = view[error.characters_written :]
                    select.select([], [self.file], [])
        except OSError as error:  # a reader that went away must not end the job
            self.gone = isinstance(error, BrokenPipeError)


def _same_place(one: BinaryIO, other: BinaryIO) -> bool:
    with suppress(AttributeError, OSError, ValueError):
        return os.path.sameopenfile(one.fileno(), other.fileno())
    return one is other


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
    """An output that writes `[node rank N] line`. Bytes pass unchanged, in bounded memory."""

    def __init__(
        self,
        stdout: BinaryIO | None = None,
        stderr: BinaryIO | None = None,
        *,
        ranks: Collection[int] | None = None,
        colour: bool = False,
    ) -> None:
        stdout, stderr = stdout or _standard("stdout"), stderr or _standard("stderr")
        self._out = _Screen(stdout)
        self._err = self._out if _same_place(stdout, stderr) else _Screen(stderr)
        self._ranks = ranks
        self._colour = colour
        self._held: dict[_Source, tuple[bytes, float]] = {}
        self._cut_short: set[_Source] = set()
        self._lock = threading.Lock()

    @property
    def reader_gone(self) -> bool:
        """Whether standard output is a pipe that nobody reads any more."""
        return self._out.gone

    def write(self, node: str, frames: Iterable[Frame]) -> None:
        with self._lock:
            for stream, rank, data in frames:
                if self._ranks is None or rank in self._ranks:
                    self._take((node, rank, stream), data)

    def flush(self, final: bool) -> None:
        with self._lock:
            for source, (data, since) in list(self._held.items()):
                if final:
                    del self._held[source]
                    self._show(source, data)
                # Only a progress bar is shown unfinished: another rank would cut a line in two.
                elif data[:1] == b"\r" and time.monotonic() - since >= _HELD_FOR:
                    self._show_up_to(source, data, len(data.rstrip(b"\r")), since)
            if final:
                self._cut_short.clear()
                for screen in (self._out, self._err):
                    if screen.open_line:
                        screen.put(b"\n")
                        screen.open_line = None

    def _take(self, source: _Source, data: bytes) -> None:
        held, since = self._held.get(source, (b"", time.monotonic()))
        data = held + data
        cut = data.rfind(b"\n") + 1
        # Carriage returns stay with what follows them, which may be a newline.
        redrawn, _, _ = data[cut:].rstrip(b"\r").rpartition(b"\r")
        cut += len(redrawn.rstrip(b"\r"))
        self._show_up_to(source, data, len(data) if len(data) - cut > _LONGEST_HELD else cut, since)

    def _show_up_to(self, source: _Source, data: bytes, cut: int, since: float) -> None:
        self._held.pop(source, None)
        if cut:
            self._show(source, data[:cut])
        if cut < len(data):
            self._held[source] = (data[cut:], time.monotonic() if cut else since)

    def _show(self, source: _Source, data: bytes) -> None:
        screen = self._out if source[2] == STDOUT else self._err
        if source in self._cut_short:
            self._cut_short.remove(source)
            if ending := _LINE_END.match(data):  # its line has been ended for it
                data = data[ending.end() :]
            if not data:
                return
        label = self._label(source)
        whole = data.endswith(b"\n")
        text = data.replace(b"\n", b"\n" + label)
        if whole:
            text = text[: -len(label)]
        if b"\r" in text:
            text = _REDRAW.sub(lambda match: match[0] + label, text)
        if screen.open_line != source:
            text = label + text
            if screen.open_line:
                self._cut_short.add(screen.open_line)
                text = b"\n" + text
        screen.open_line = None if whole else source
        screen.put(text)

    def _label(self, source: _Source) -> bytes:
        node, rank, _ = source
        label = f"[{node}]" if rank == NO_RANK else f"[{node} rank {rank}]"
        if self._colour:
            number = zlib.crc32(node.encode()) if rank == NO_RANK else rank
            shade = _COLOURS[number % len(_COLOURS)]
            label = f"\x1b[{shade}m{label}\x1b[0m"
        return f"{label} ".encode()
