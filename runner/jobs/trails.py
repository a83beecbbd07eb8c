"""What a follower knows of each node of an attempt, and when it may give one up for dead."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from runner.domain.node import Node
from runner.node.task import Cause, Status

_STORE_SILENCE = 120.0
"""Beyond `lost_after`. A live node rewrites its status in the store every 30 s."""
_START_PATIENCE = 120.0


@dataclass
class Trail:
    rank: int
    name: str
    pace: float
    """How long the node may hold a request for news."""
    node: Node | None = None
    status: Status | None = None
    settled: bool = False
    silent_since: float | None = None
    failing: bool = False
    never_started: bool = False
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def out_of_touch(self) -> bool:
        overdue = time.monotonic() - (self.silent_since or float("inf")) > 2.5 * self.pace
        return not self.settled and (self.node is None or self.failing or overdue)


def presumed_dead(
    trail: Trail, trails: Sequence[Trail], quiet_for: float, queued: bool, lost_after: float | None
) -> tuple[Cause, str] | None:
    """Our own silence proves nothing, since it may be this machine that is cut off.

    `quiet_for` is the age of its status in the store. `lost_after` is None where nodes write none.
    """
    for other in trails:
        for found in other.status["failures"] if other.status and other is not trail else ():
            if found["node"] == trail.name and found["cause"] == "node_lost":
                return "node_lost", found["excerpt"]
    if queued and trail.never_started and not any(each.status for each in trails):
        return None  # a controller was killed as it started this, and the next will finish
    if trail.never_started and quiet_for > _START_PATIENCE:
        return "node_lost", f"The job never started on {trail.name}, or its files are gone."
    if lost_after is not None and quiet_for > lost_after + _STORE_SILENCE:
        text = f"{trail.name} has not been heard from, and has stopped writing to the store."
        return "node_lost", text
    return None
