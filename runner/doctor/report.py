"""The results of `doctor`: a reading from each node, and the findings made from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from runner.domain.node import Node

Severity = Literal["ok", "warning", "problem"]


@dataclass(frozen=True)
class Clock:
    """A node's clock, compared with this machine's."""

    offset: float
    """Seconds ahead of this machine's clock."""
    within: float
    """How far off that may be: half the round trip."""


@dataclass(frozen=True)
class Reading:
    """What `doctor` measured on one node."""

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
    """One check's result for some nodes, with the fix if it is a fault."""

    check: str
    status: Severity
    nodes: tuple[str, ...]
    message: str
    fix: str = ""


@dataclass(frozen=True)
class Report:
    """The result of `doctor`: its findings, and the readings behind them."""

    findings: list[Finding]
    readings: list[Reading]

    @property
    def ok(self) -> bool:
        """Whether no check found a problem. Warnings do not count."""
        return all(finding.status != "problem" for finding in self.findings)
