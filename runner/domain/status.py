"""What `status` reports. It is gathered without SSH."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, cast

from runner.domain.backend import Backend, StackBackend
from runner.domain.node import Node
from runner.progress import Progress

if TYPE_CHECKING:
    from runner.backends.aws.backend import AwsBackend
    from runner.backends.aws.inventory import Resource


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
    bills_after_deadline: "list[Resource]" = field(default_factory=list)
    version: int = 1


def on_aws(backend: Backend) -> "AwsBackend | None":
    """Without importing boto3 for the sources that do not need it."""
    is_aws = isinstance(backend, StackBackend) and backend.output.aws
    return cast("AwsBackend", backend) if is_aws else None


async def status_of(backend: Backend, progress: Progress) -> Status:
    if aws := on_aws(backend):
        from runner.backends.aws.status import report

        return await report(aws, progress)
    return basic_status(backend, await backend.nodes(), await backend.sizes())


def basic_status(backend: Backend, nodes: list[Node], sizes: Mapping[str, int]) -> Status:
    output = backend.output if isinstance(backend, StackBackend) else None
    pools = {}
    for name, pool in backend.pools.items():
        live = [node for node in nodes if node.pool == name and node.state != "leaving"]
        settings = output.pools[name] if output else None
        pools[name] = PoolStatus(
            size=sizes[name],
            running=len(live),
            min_nodes=pool.min_nodes,
            max_nodes=pool.max_nodes,
            outdated=sum(node.outdated for node in live),
            instance_type=settings.instance_type if settings else None,
            market=settings.market if settings else None,
            zones=settings.zones if settings else (),
        )
    return Status(
        stack=output.stack if output else None,
        backend=output.backend if output else "hosts",
        nodes=nodes,
        pools=pools,
        store=backend.store.url,
        region=output.aws.region if output and output.aws else None,
        hourly_usd=0.0 if output else None,
        cost_usd=0.0 if output else None,
    )
