"""Watches for what AWS is about to do to this node: a spot reclaim, or the stack's deadline."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from . import aws
from .task import Aws, Cause

_EVERY = 3.0
_DEADLINE_EVERY = 30.0


def watch(node: Aws, deadline_grace: float, alarm: Callable[[Cause, str], None]) -> None:
    threading.Thread(target=_watch, args=(node, deadline_grace, alarm), daemon=True).start()


def _watch(node: Aws, deadline_grace: float, alarm: Callable[[Cause, str], None]) -> None:
    deadline: float | None = None
    read_at = -_DEADLINE_EVERY

    def is_near() -> bool:
        return deadline is not None and time.time() >= deadline - deadline_grace

    while True:
        with suppress(OSError):
            if node["spot"] and (notice := aws.metadata("spot/instance-action")):
                return alarm("spot_reclaim", f"AWS gave notice: {notice}")
        with suppress(OSError):
            # Read once more before acting on it, in case it has just been extended.
            if is_near() or time.monotonic() - read_at >= _DEADLINE_EVERY:
                deadline = aws.deadline(node["region"], node["deadline_parameter"])
                read_at = time.monotonic()
        if is_near():
            when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(deadline))
            return alarm("deadline", f"The stack's machines go at {when}.")
        time.sleep(_EVERY)
