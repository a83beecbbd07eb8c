"""A source's nodes together with our connections to them: reaching them, and waiting for them."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from infra.model.errors import BadInput, ClusterError, suggest
from runner.concurrency import gather_or_cancel
from runner.domain.backend import Backend, NodeNotReady
from runner.domain.node import Node
from runner.progress import Progress
from runner.remote.agent import AgentClient
from runner.remote.connections import Connections
from runner.remote.errors import Unreachable

T = TypeVar("T")

REACHABLE_WITHIN = timedelta(minutes=10)
"""From a machine's launch. An older one that does not answer is not booting."""
BOOTED_WITHIN = timedelta(minutes=45)
_TIMEOUTS_TOLERATED = 6


class BootFailed(ClusterError):
    def __init__(self, node: Node, message: str, fix: str) -> None:
        super().__init__(message, fix)
        self.node = node


class ClusterClient:
    def __init__(self, backend: Backend, progress: Progress) -> None:
        self.backend = backend
        self.progress = progress
        self.connections = Connections(backend)
        self._agents: dict[str, AgentClient] = {}
        self._starting: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._facts: dict[str, dict[str, Any]] = {}

    async def close(self) -> None:
        await gather_or_cancel(agent.close() for agent in self._agents.values())
        await self.connections.close()

    async def forget(self, name: str) -> None:
        """Lets go of a node that has left, for a caller that lives longer than many nodes."""
        self._facts.pop(name, None)
        self._starting.pop(name, None)
        if agent := self._agents.pop(name, None):
            await agent.close()

    async def select(self, on: str | Iterable[str] | None) -> list[Node]:
        """The nodes that `on` names: nodes, pools or `chief`, listed or joined by commas."""
        nodes = await self.backend.nodes()
        if not nodes:
            raise ClusterError(
                f"No node of {self.backend.name} is running.", f"See `status {self.backend.flags}`."
            )
        names = {
            part.strip()
            for each in ([on] if isinstance(on, str) else on or ())
            for part in each.split(",")
        }
        if not names:
            return nodes
        known = {"chief", *self.backend.pools, *(node.name for node in nodes)}
        for name in sorted(names - known):
            raise BadInput(
                f"There is no node or pool '{name}' in {self.backend.name}.", suggest(name, known)
            )
        return [
            n for n in nodes if names & {n.name, n.pool} or ("chief" in names and n is nodes[0])
        ]

    async def agent(self, node: Node) -> AgentClient:
        """One try. `reach` is for callers who would rather wait for a node that is booting."""
        async with self._starting[node.name]:
            if node.name not in self._agents or not self._agents[node.name].alive:
                self._agents[node.name] = await AgentClient.start(self.connections, node)
            return self._agents[node.name]

    async def call(self, node: Node, name: str, payload: bytes = b"", /, **arguments: Any) -> Any:
        """Asks the node's agent (see `runner/node/agent.py`), naming the node if it cannot."""

        async def ask() -> Any:
            return await (await self.agent(node)).call(name, payload, **arguments)

        return await self.reach(node, ask)

    async def reach(
        self,
        node: Node,
        attempt: Callable[[], Awaitable[T]],
        waiting: Callable[[str], None] | None = None,
    ) -> T:
        """Repeats `attempt` while the node may still be booting, then says why it cannot be had."""
        timeouts = 0
        while True:
            try:
                return await attempt()
            except NodeNotReady as error:
                timed_out = isinstance(error, Unreachable) and error.timed_out
                timeouts += timed_out
                # Its key is on the console by now, so it is up, and something drops our packets.
                if _age(node) > REACHABLE_WITHIN or timeouts >= _TIMEOUTS_TOLERATED:
                    fix = await self.backend.why_unreachable(node, timed_out)
                    raise ClusterError(f"Cannot reach {node.name}: {error.message}.", fix) from None
                (waiting or (lambda why: self.progress.waiting(f"Waiting for {node.name}: {why}")))(
                    error.message
                )
            await asyncio.sleep(2)

    async def ready(self, nodes: Sequence[Node]) -> list[Node]:
        """Waits until all have booted. Returns them with what only they could tell us."""
        states = dict.fromkeys((node.name for node in nodes), "connecting")
        counts = Counter(states.values())

        def show(name: str, state: str | None) -> None:
            counts[states.pop(name)] -= 1
            if state:
                states[name] = state
                counts[state] += 1
            reasons = "; ".join(f"{count}: {why}" for why, count in counts.items() if count)
            done = len(nodes) - len(states)
            self.progress.waiting(
                f"{done} of {len(nodes)} nodes ready ({reasons})" if states else None
            )

        async def one(node: Node) -> None:
            if node.name not in self._facts:
                await self.reach(
                    node, lambda: self._booted(node, show), lambda why: show(node.name, why)
                )
            show(node.name, None)

        try:
            await gather_or_cancel(map(one, nodes))
        finally:
            self.progress.waiting(None)
        return self._informed(nodes)

    async def _booted(self, node: Node, show: Callable[[str, str], None]) -> None:
        agent, waited = await self.agent(node), False
        while self.backend.boots and (boot := await agent.call("boot"))["state"] != "ready":
            if boot["state"] == "failed" or _age(node) > BOOTED_WITHIN:
                tail = "\n".join(f"  {line}" for line in boot["log"].splitlines()[-20:])
                reason = boot["reason"] or "its boot script has not finished in 45 minutes"
                raise BootFailed(
                    node,
                    f"{node.name} failed to boot: {reason}",
                    f"The end of its boot log:\n{tail}",
                )
            show(node.name, "running its boot script")
            waited = True
            await asyncio.sleep(1)
        if waited:
            # A session that began during the boot has the limits from before it.
            await agent.close()
            (connection := await self.connections.get(node)).close()
            await connection.wait_closed()
            agent = await self.agent(node)
        unknown = node.slots is None or not self.backend.nodes_reach_store
        self._facts[node.name] = await agent.call("facts", accelerators=unknown)

    def _informed(self, nodes: Sequence[Node]) -> list[Node]:
        one_machine = len({self._facts[node.name]["hostname"] for node in nodes}) == 1
        informed = []
        for node in nodes:
            facts = self._facts[node.name]
            if facts["gpus"] and not node.accelerator and node.gpus is None:
                node = replace(node, accelerator="nvidia", accelerators=facts["gpus"])
            slots = node.slots or node.accelerators or facts["cores"]
            informed.append(
                replace(node, slots=slots, address=peer_address(node, facts, one_machine))
            )
        return informed


def peer_address(node: Node, facts: dict[str, Any], one_machine: bool) -> str:
    """Where the others reach a node, which a name from the user's SSH config does not tell."""
    if node.instance_id and node.address:
        return node.address
    address = facts["address"] or node.address
    if not one_machine and (address.startswith("127.") or ":" in address):
        return str(
            next((each for each in facts["addresses"] if not each.startswith("127.")), address)
        )
    return "127.0.0.1" if address == "::1" else str(address)


def _age(node: Node) -> timedelta:
    return datetime.now(UTC) - node.launched if node.launched else timedelta.max
