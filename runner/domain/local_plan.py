"""The plan of a `local` stack."""

from typing import ClassVar, Literal

from infra.model.hardware import Interface
from infra.model.record import Record


class LocalPoolPlan(Record):
    """One pool of a `local` stack's plan."""

    nodes: int
    min_nodes: int
    max_nodes: int
    accelerators: int = 0
    interfaces: tuple[Interface, ...] = ()
    choice: ClassVar[str] = "local"
    hourly_usd: ClassVar[float] = 0.0


class LocalPlan(Record):
    """The plan of a `local` stack, with those fields of a `Plan` that mean something there."""

    version: int = 1
    stack: str
    access: Literal["local"] = "local"
    pools: dict[str, LocalPoolPlan]
    hourly_usd: float = 0.0
    full_hourly_usd: float = 0.0
    warnings: tuple[str, ...] = ()
