"""How the library reports what it is doing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

_log = logging.getLogger("muster")


class Progress:
    """The receiver of progress reports: the `muster` logger, unless a subclass does otherwise."""

    def waiting(self, text: str | None) -> None:
        """What is being waited for now, in place of the last; None when the wait is over."""
        if text:
            _log.debug(text)

    def note(self, text: str) -> None:
        _log.info(text)

    def warn(self, text: str) -> None:
        _log.warning(text)


@contextmanager
def waiting(progress: Progress, text: str | None = None) -> Iterator[None]:
    """A wait that is over when the block ends, whatever was reported inside it."""
    if text:
        progress.waiting(text)
    try:
        yield
    finally:
        progress.waiting(None)
