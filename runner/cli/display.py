"""Progress on standard error: a spinner on a terminal, and plain lines elsewhere."""

import atexit
import sys
import threading
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

import click

from runner.cli.common import has_colour
from runner.progress import Progress

if TYPE_CHECKING:
    from rich.status import Status

_SHOWN_AFTER = 0.3
_LINE_EVERY = 3.0


class Display(Progress):
    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._lock = threading.RLock()
        self._waiting: str | None = None
        self._shown: str | None = None
        self._timer: threading.Timer | None = None
        self._spinner: Status | None = None
        atexit.register(self.waiting, None)

    def waiting(self, text: str | None) -> None:
        """A wait that is over at once is never shown."""
        with self._lock:
            self._waiting = text
            if text is None:
                self._hide_spinner()
            elif self._timer is None:
                self._timer = threading.Timer(
                    _SHOWN_AFTER if self._terminal else _LINE_EVERY, self._draw
                )
                self._timer.daemon = True
                self._timer.start()

    def note(self, text: str) -> None:
        with self._lock, suppress(OSError):
            self._hide_spinner()
            click.echo(text, err=True)
            self.waiting(self._waiting)

    def warn(self, text: str) -> None:
        label = click.style("warning:", fg="yellow", bold=True) if has_colour() else "warning:"
        self.note(f"{label} {text}")

    def _draw(self) -> None:
        with self._lock, suppress(OSError):
            self._timer = None
            if self._waiting and self._terminal:
                from rich.console import Console
                from rich.text import Text

                self._spinner = self._spinner or Console(stderr=True).status("")
                self._spinner.update(Text(self._waiting))
                self._spinner.start()
            elif self._waiting and self._waiting != self._shown:
                click.echo(self._waiting, err=True)
                self._shown = self._waiting

    def _hide_spinner(self) -> None:
        if self._spinner:
            self._spinner.stop()
            self._spinner = None


@cache
def progress() -> Display:
    return Display()
