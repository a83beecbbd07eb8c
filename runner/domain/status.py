"""What `status` reports. It is gathered without SSH."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from runner.domain.node import Node
from runner.domain.results import Resource


@dataclass(frozen=True)
class PoolStatus:
    size: int
    """How many nodes it has been asked for."""
    running: int
    """How many it has, counting those that are starting."""
    min_nodes: int
    max_nodes: int
    outdated: int = 0
    instance_type: str | None = None
    """What a new node gets."""
    market: str | None = None
    zones: Sequence[str] = ()
    reason: str | None = None
    """AWS's own words for why it is short."""


@dataclass(frozen=True)
class Status:
    stack: str | None
    backend: str
    """`aws`, `local` or `hosts`."""
    nodes: list[Node]
    pools: dict[str, PoolStatus]
    store: str
    region: str | None = None
    gateway: Node | None = None
    deadline: datetime | None = None
    seconds_left: int | None = None
    expired: bool = False
    hourly_usd: float | None = 0.0
    cost_usd: float | None = 0.0
    """Machines only, at today's prices. None if a part of it is unknown."""
    bills_after_deadline: list[Resource] = field(default_factory=list)
    version: int = 1
