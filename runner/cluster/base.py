"""What every part of `AsyncCluster` stands on, and the basics: nodes, hostfiles and commands."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, ClassVar

from infra.model.errors import ClusterError, MusterError
from runner.concurrency import Blocking, blocking, gather_or_cancel
from runner.domain.backend import Backend, NodeNotReady
from runner.domain.node import Node
from runner.domain.topology import ring_order
from runner.launchers.hostfiles import renderer
from runner.output import Output
from runner.progress import Progress
from runner.remote import command as remote
from runner.remote.client import ClusterClient
from runner.remote.command import Result


class AsyncBase:
    def __init__(self, backend: Backend, progress: Progress | None = None) -> None:
        self._backend = backend
        self._progress = progress or Progress()
        self._client = ClusterClient(backend, self._progress)
        self._closing = AsyncExitStack()

    @property
    def flags(self) -> str:
        """What names this cluster on the command line."""
        return self._backend.flags

    async def close(self) -> None:
        await self._closing.aclose()
        await self._client.close()

    async def nodes(self) -> list[Node]:
        """The live nodes, each once, in a stable order with the chief first."""
        return await self._backend.nodes()

    async def chief(self) -> Node:
        return (await self._client.select(None))[0]

    async def wait_ready(self, on: str | Iterable[str] | None = None) -> list[Node]:
        """Waits until the nodes have booted, and names the one that cannot."""
        return await self._client.ready(await self._client.select(on))

    async def hostfile(self, format: str = "openmpi", on: str | Iterable[str] | None = None) -> str:
        """`openmpi`, `mpich`, `deepspeed`, `plain` or `json`. Connects only to count slots."""
        render, nodes = renderer(format), ring_order(await self._client.select(on))
        unknown = [node for node in nodes if node.slots is None and format.lower() != "plain"]
        counted = {node.name: node.slots for node in await self._client.ready(unknown)}
        return render([node.with_slots(counted.get(node.name, node.slots)) for node in nodes])

    async def run(
        self,
        command: str | Sequence[str],
        *,
        on: str | Iterable[str] | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        output: Output | None = None,
    ) -> list[Result]:
        """Runs a short command on every node at once, and returns a result for each.

        A string is bash, and a list is passed word for word. With `output`, what the command
        writes goes there as it comes, and is not kept in the results.
        """
        variables = dict(env or {})
        remote.check(command, variables, timeout)

        async def on_node(node: Node) -> Result:
            script = remote.script_for(command, variables, node.activate)
            try:
                await self._connect(node)
                return await remote.run(self._client.connections, node, script, output, timeout)
            except ClusterError as error:
                return Result(node, error.exit_code, error=about(node, error))

        nodes = await self._client.select(on)
        async with flushing(output):
            return await gather_or_cancel(map(on_node, nodes))

    async def _connect(self, node: Node) -> None:
        """Waits for a node that is booting."""
        try:
            await self._client.reach(node, lambda: self._client.connections.get(node))
        finally:
            self._progress.waiting(None)


def about(node: Node, error: MusterError) -> str:
    """The error's text, which names the node."""
    if isinstance(error, NodeNotReady):
        return f"{node.name}: {error}."
    return str(error) if node.name in error.message else f"{node.name}: {error}"


@asynccontextmanager
async def flushing(output: Output | None) -> AsyncIterator[None]:
    async def tick(output: Output) -> None:
        while True:
            await asyncio.sleep(1)
            await asyncio.to_thread(output.flush, False)

    if output is None:
        yield
        return
    ticking = asyncio.create_task(tick(output))
    try:
        yield
    finally:
        ticking.cancel()
        await asyncio.to_thread(output.flush, True)


class Base(Blocking[Any]):
    _async_class: ClassVar[type[AsyncBase]]

    def close(self) -> None:
        if not self._loop.closed:
            try:
                self._loop.run(self._inner.close())
            finally:
                self._loop.close()

    @property
    def flags(self) -> str:
        return str(self._inner.flags)

    @property
    def nodes(self) -> list[Node]:
        return self._loop.run(AsyncBase.nodes(self._inner))

    @property
    def chief(self) -> Node:
        return self._loop.run(AsyncBase.chief(self._inner))

    wait_ready = blocking(AsyncBase.wait_ready)
    hostfile = blocking(AsyncBase.hostfile)
    run = blocking(AsyncBase.run)
