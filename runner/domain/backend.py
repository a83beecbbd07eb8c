"""Where nodes come from. Nothing after discovery knows which source it has."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infra.model.errors import ClusterError
from runner.domain.node import Node
from runner.domain.store import Store, Vault
from runner.node.protocol import AwsSettings, Cause
from runner.progress import Progress

if TYPE_CHECKING:
    from infra.model.outputs import ClusterOutput

UNKNOWN = ""
"""The identity of a store that is read alone, whose stack may or may not be up."""


@dataclass(frozen=True)
class Pool:
    name: str
    nodes: int
    min_nodes: int
    max_nodes: int
    sample: Node
    """What a node of this pool looks like, for checking a job before any is paid for."""
    resizable: bool = True
    idle_timeout: float | None = None


@dataclass(frozen=True)
class Login:
    """How to reach a node and know it. What is left unset comes from the user's SSH config."""

    host: str
    port: int | None = None
    user: str | None = None
    private_key: str | None = field(default=None, repr=False)
    key_file: str | None = None
    host_keys: tuple[str, ...] | None = None
    config: tuple[Path, ...] = ()
    proxy_command: str | None = None
    gateway: Node | None = None


class NodeNotReady(ClusterError):
    """A node cannot be reached, for a reason that may pass while it boots."""


class NoCapacity(ClusterError):
    """The nodes were asked for, and not granted."""


class Backend(ABC):
    name: str
    """For messages: `stack 'dev'`."""
    flags: str
    """What names it on the command line, for the fixes that we suggest."""
    identity: str
    """Differs between two creations of one stack."""
    pools: Mapping[str, Pool]
    store: Store
    vault: Vault
    head: str | None = None
    job_defaults: Mapping[str, Any] = {}
    queues: Mapping[str, Sequence[str]] = {}
    nodes_reach_store = True
    boots = False
    """Whether its nodes take time to boot, and say when they have."""

    @abstractmethod
    async def nodes(self) -> list[Node]:
        """The live nodes, each once, in a stable order with the chief first."""

    @abstractmethod
    async def login(self, node: Node) -> Login: ...

    async def sizes(self) -> dict[str, int]:
        """How many nodes each pool has been asked for, which may not all exist yet."""
        nodes = await self.nodes()
        return {name: sum(node.pool == name for node in nodes) for name in self.pools}

    async def acquire(
        self, pool: str, count: int, progress: Progress, without: Collection[str] = ()
    ) -> list[Node]:
        """Returns once the pool has `count` nodes besides those named in `without`.

        The result is the nodes by which it grew. If it cannot get them all, or is cancelled, it
        gives them back first.
        """
        raise ClusterError(f"Pool '{pool}' of {self.name} cannot grow to {count} nodes.")

    async def remove(self, nodes: Sequence[Node], *, replace: bool = False) -> list[Node]:
        """Ends these nodes, as far as `min_nodes` allows, and returns those that it ended.

        With `replace` their pools keep their size.
        """
        return []

    async def stop_asking(self, pool: str) -> None:  # noqa: B027
        """Lowers a pool's size to the nodes that it has."""

    async def gone(self, names: Collection[str], identity: str) -> dict[str, tuple[Cause, str]]:
        """Those of a job's nodes that are known to be dead and not just out of reach, and why."""
        live = {node.name for node in await self.nodes()} if identity == self.identity else set()
        return {
            name: ("node_lost", f"{name} no longer exists.") for name in names if name not in live
        }

    def owns(self, identity: str, node_names: Collection[str]) -> bool:
        """Whether a job in the store is one of this cluster's."""
        return True

    async def why_unreachable(self, node: Node, timed_out: bool) -> str:
        """The fix to suggest, and the end of the node's boot log if it can be had without SSH."""
        return "Check that the machine is on, and that `ssh` reaches it."

    async def aws_for(self, node: Node) -> AwsSettings | None:
        return None

    async def deadline(self) -> datetime | None:
        return None


class StackBackend(Backend):
    """What an AWS stack and a local one share."""

    def __init__(self, output: "ClusterOutput", private_key: str) -> None:
        self.output = output
        self.private_key = private_key
        self.name = f"stack '{output.stack}'"
        self.flags = f"--stack {output.stack}"
        self.identity = output.creation_id
        self.head = output.head
        self.queues = output.queues
        self.job_defaults = output.job_defaults
        self.pools = {
            name: Pool(
                name,
                pool.nodes,
                pool.min_nodes,
                pool.max_nodes,
                self.sample(name),
                not pool.fleet_id,
                pool.idle_timeout,
            )
            for name in sorted(output.pools, key=lambda name: (name != output.head, name))
            for pool in [output.pools[name]]
        }

    @abstractmethod
    def sample(self, pool: str) -> Node: ...
