"""Everyday work on a cluster: copying, logging in, forwarding ports and checking its health."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from infra.model.errors import BadInput, MusterError
from infra.model.paths import PathLike
from runner.cluster.base import AsyncBase, Base, about
from runner.concurrency import blocking, gather_or_cancel
from runner.doctor.examine import examine
from runner.doctor.report import Report
from runner.domain.node import Node
from runner.remote import copy, openssh
from runner.remote.copy import Copied
from runner.remote.forward import AsyncForward, Forward, check_port
from runner.remote.routes import Route
from runner.text import join_names, plural

On = str | Iterable[str] | None

_COPIES_AT_ONCE = 16


class AsyncEveryday(AsyncBase):
    async def put(
        self, source: PathLike, destination: PathLike = "~", *, on: On = None
    ) -> list[Copied]:
        """Copies a file or folder to every node, to where `cp -r` would put it."""
        local, remote = os.fspath(source), _named(destination)
        connections = self._client.connections
        copy.check_source(local)

        async def locate(node: Node) -> Copied:
            return Copied(node, await copy.locate(connections, node, local, remote))

        # All decide first. On a shared disk, one would take another's copy for the folder to fill.
        places = {c.node: c for c in await self._on_each(await self._client.select(on), locate)}

        async def send(node: Node) -> Copied:
            return await copy.put(connections, node, local, str(places[node].path))

        sent = await self._on_each([node for node in places if not places[node].error], send)
        return list((places | {each.node: each for each in sent}).values())

    async def get(self, source: PathLike, folder: PathLike = ".", *, on: On = None) -> list[Copied]:
        """Copies a file or folder from every node into `folder/NODE/`."""
        remote, local, connections = _named(source), Path(folder), self._client.connections
        copy.check_folder(local)
        nodes = await self._client.select(on)
        return await self._on_each(nodes, lambda n: copy.get(connections, n, remote, local))

    async def ssh_command(
        self,
        node: str | None = None,
        command: str | Sequence[str] | None = None,
        *,
        terminal: bool = False,
    ) -> list[str]:
        """The words that run OpenSSH's `ssh` on a node (the chief), for `subprocess`."""
        route = await self._route(await self._only(node), {})
        return openssh.command_line(route, command, terminal)

    async def ssh_options(self, on: On = None) -> dict[str, openssh.Options]:
        """`ssh_config` as data: each node's keywords, with their values."""
        gateways: dict[str, Route] = {}
        first, *rest = await self._client.select(on)
        routes = [await self._route(first, gateways)]
        routes += await gather_or_cancel(self._route(node, gateways) for node in rest)
        return {route.name: openssh.options_for(route) for route in routes}

    async def ssh_config(self, on: On = None) -> str:
        """An OpenSSH config in which each node's name leads to that node."""
        return openssh.render(await self.ssh_options(on))

    async def forward(
        self, port: int, *, on: str | None = None, local_port: int | None = None
    ) -> AsyncForward:
        """Leads a port on 127.0.0.1 to `port` on a node (the chief). `local_port=0` takes any."""
        check_port(port)
        check_port(local_port or 0, lowest=0)
        node = await self._only(on)
        await self._connect(node)
        forward = AsyncForward(self._client.connections, node, port, self._progress)
        self._closing.push_async_callback(forward.close)
        await forward.open(local_port)
        return forward

    async def doctor(self, on: On = None) -> Report:
        """Checks the nodes as they are now, without waiting for any to boot."""
        nodes = await self._client.select(on)
        self._progress.waiting(f"Examining {plural(len(nodes), 'node')}")
        try:
            return await examine(self._client, nodes)
        finally:
            self._progress.waiting(None)

    async def _only(self, name: str | None) -> Node:
        nodes = await self._client.select("chief" if name is None else [name])
        if len(nodes) != 1:
            raise BadInput(
                f"'{name}' is {plural(len(nodes), 'node')}, and this needs one.",
                f"Name one of them: {join_names([n.name for n in nodes])}."
                if nodes
                else "Name a node.",
            )
        return nodes[0]

    async def _route(self, node: Node, gateways: dict[str, Route]) -> Route:
        try:
            login = await self._client.reach(node, lambda: self._backend.login(node))
        finally:
            self._progress.waiting(None)
        route = replace(await self._client.connections.routes.of(login), name=node.name)
        if gateway := login.gateway:
            if gateway.name not in gateways:
                gateways[gateway.name] = await self._route(gateway, gateways)
            route = replace(route, jump=gateways[gateway.name])
        return route

    async def _on_each(
        self, nodes: Sequence[Node], copy: Callable[[Node], Awaitable[Copied]]
    ) -> list[Copied]:
        turns, left = asyncio.Semaphore(_COPIES_AT_ONCE), set(nodes)

        async def one(node: Node) -> Copied:
            try:
                await self._connect(node)
                async with turns:
                    self._progress.waiting(f"Copying: {plural(len(left), 'node')} to go")
                    return await copy(node)
            except MusterError as error:
                return Copied(node, exit_code=error.exit_code, error=about(node, error))
            finally:
                left.discard(node)

        try:
            return await gather_or_cancel(map(one, nodes))
        finally:
            self._progress.waiting(None)


def _named(path: PathLike) -> str:
    """An unset shell variable must not mean the node's whole home."""
    if not (text := os.fspath(path)) or "\0" in text:
        raise BadInput("The path on the nodes is empty or not a path.", "Write `~` for the home.")
    return text


class Everyday(Base):
    put = blocking(AsyncEveryday.put)
    get = blocking(AsyncEveryday.get)
    ssh_command = blocking(AsyncEveryday.ssh_command)
    ssh_options = blocking(AsyncEveryday.ssh_options)
    ssh_config = blocking(AsyncEveryday.ssh_config)
    doctor = blocking(AsyncEveryday.doctor)

    def forward(
        self, port: int, *, on: str | None = None, local_port: int | None = None
    ) -> Forward:
        """Leads a port on 127.0.0.1 to `port` on a node (the chief). `local_port=0` takes any."""
        opening = AsyncEveryday.forward(self._inner, port, on=on, local_port=local_port)
        return Forward(self._loop.run(opening), self._loop)
