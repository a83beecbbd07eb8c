"""How a command ends early: on a signal, or when its output has nowhere to go."""

import atexit
import os
import select
import signal
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

INTERRUPTED = 128 + signal.SIGINT
READER_GONE = 128 + signal.SIGPIPE
BURST = 1.0
"""Signals this close together are one request: a wrapper passes on what its whole group got."""

_STOPPING = (signal.SIGINT, signal.SIGTERM)


def on_signals(handler: Callable[[int, object], object] | signal.Handlers) -> None:
    # A shell starts a background command with SIGINT ignored, and scripts still send it.
    for signum in _STOPPING:
        signal.signal(signum, handler)


def interrupt_on_signals() -> None:
    """Raises `KeyboardInterrupt` once for each burst, so that undoing is not cut short."""
    quiet_until = 0.0

    def interrupt(*_: object) -> None:
        nonlocal quiet_until
        if (now := time.monotonic()) >= quiet_until:
            quiet_until = now + BURST
            raise KeyboardInterrupt

    on_signals(interrupt)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPPING)  # a caller may have held them till now


def leave_on_signals(code: int) -> None:
    """For when the status is settled. A signal then only ends the wait for a stalled reader."""

    def leave_soon(*_: object) -> None:
        if not signal.getitimer(signal.ITIMER_REAL)[0]:
            signal.setitimer(signal.ITIMER_REAL, BURST)

    signal.signal(signal.SIGALRM, lambda *_: os._exit(code))
    on_signals(leave_soon)
    # Python takes its handlers away before it ends, and a signal would then decide the status.
    atexit.register(signal.setitimer, signal.ITIMER_REAL, 0)
    atexit.register(on_signals, signal.SIG_IGN)


@contextmanager
def while_read() -> Iterator[None]:
    """Raises `BrokenPipeError` in the block as soon as standard output has lost its reader.

    A write would tell, but a job may never write again.
    """
    is_inside = True

    def interrupt(*_: object) -> None:
        if is_inside:
            raise BrokenPipeError

    def watch() -> None:
        poller = select.poll()
        poller.register(1, select.POLLHUP)
        poller.poll()
        signal.pthread_kill(waiting, signal.SIGUSR1)

    try:
        mode = os.fstat(1).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            waiting = threading.get_ident()
            signal.signal(signal.SIGUSR1, interrupt)
            atexit.register(signal.signal, signal.SIGUSR1, signal.SIG_IGN)
            threading.Thread(target=watch, daemon=True).start()
        yield
    finally:
        is_inside = False


def flush_or_drop(stream: TextIO | None) -> OSError | None:
    """Why the stream cannot be written, if so. Python would complain of what it holds at exit."""
    try:
        if stream:
            stream.flush()
    except OSError as error:
        assert stream
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return error
    return None
