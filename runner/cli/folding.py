"""The output of `exec`, in which identical text from several nodes is shown once."""

import threading
from collections.abc import Iterable, Sequence

from runner.node.logformat import NO_RANK, STDERR, STDOUT, Frame
from runner.output import LabelledOutput

_MOST_BYTES = 64 << 10
_MOST_SECONDS = 5.0


class ReaderGone(Exception):
    """Our output was closed, as by `| head`, so the command should end as a local one would."""


class FoldedOutput:
    """Output that is held until the command ends, or streamed once it passes either limit."""

    def __init__(self, fold: bool, colour: bool) -> None:
        self._lines = LabelledOutput(colour=colour)
        self._held: dict[tuple[str, int], bytes] | None = {} if fold else None
        self._lock = threading.RLock()
        self._timer = threading.Timer(_MOST_SECONDS, self._release)
        self._timer.daemon = True

    @property
    def write_error(self) -> OSError | None:
        return self._lines.write_error

    def write(self, node: str, frames: Iterable[Frame]) -> None:
        with self._lock:
            for frame in frames:
                if self._held is None:
                    self._lines.write(node, [frame])
                    continue
                if not self._held:
                    self._timer.start()
                source = node, frame.stream
                self._held[source] = self._held.get(source, b"") + frame.data
                if len(self._held[source]) > _MOST_BYTES:
                    self._release()
        if self._lines.reader_gone:
            raise ReaderGone

    def flush(self, final: bool) -> None:
        self._lines.flush(final)

    def finish(self, nodes: Sequence[str]) -> None:
        """Shows what is held, in the order of `nodes`, which an interrupt leaves empty."""
        with self._lock:
            self._timer.cancel()
            held, self._held = self._held or {}, None
        order = nodes or sorted({node for node, _ in held})
        for stream in (STDOUT, STDERR):
            alike: dict[bytes, list[str]] = {}
            for node in order:
                if (node, stream) in held:
                    alike.setdefault(held[node, stream], []).append(node)
            for data, names in alike.items():
                everyone = len(names) == len(nodes) > 4
                label = f"all {len(names)} nodes" if everyone else ",".join(names)
                self._lines.write(label, [Frame(stream, NO_RANK, data)])
                self._lines.flush(True)
        self._lines.flush(True)

    def _release(self) -> None:
        with self._lock:
            held, self._held = self._held or {}, None
            for (node, stream), data in held.items():
                self._lines.write(node, [Frame(stream, NO_RANK, data)])
