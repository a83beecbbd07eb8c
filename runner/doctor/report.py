"""What `doctor` measures on a node, and what it makes of that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from runner.domain.node import Node

Severity = Literal["ok", "warning", "problem"]


@dataclass(frozen=True)
class Clock:
    offset: float
    """Seconds ahead of this machine's clock."""
    within: float
    """How far off that may be: half the round trip."""


@dataclass(frozen=True)
class Reading:
    node: Node
    clock: Clock
    disk_free: int
    disk_total: int
    peers: int = 0
    """How many other nodes it tried to reach."""
    unreachable: Mapping[str, str] = field(default_factory=dict)
    activates: bool = True
    gpus: int = 0
    neuron_devices: int = 0
    efa_devices: int = 0
    efa_provider: bool = False
    memlock: int | None = None
    """In bytes, or None for no limit."""
    versions: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Finding:
    check: str
    status: Severity
    nodes: tuple[str, ...]
    message: str
    fix: str = ""


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    readings: list[Reading]

    @property
    def ok(self) -> bool:
        """Warnings do not count."""
        return all(finding.status != "problem" for finding in self.findings)
