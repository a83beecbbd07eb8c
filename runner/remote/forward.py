"""`forward`: a port on this machine's loopback address that leads to a port on a node."""

import asyncio
import os
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any

from infra.model.errors import BadInput, ClusterError, MusterError
from runner.concurrency import Blocking, LoopThread, cancel_all, gather_or_cancel
from runner.domain.node import Node
from runner.remote.client import ClusterClient
from runner.remote.errors import broken

if TYPE_CHECKING:
    from asyncssh import SSHReader, SSHWriter

LOOPBACK = "127.0.0.1"


class AsyncForward(AbstractAsyncContextManager["AsyncForward"]):
    """A local port forwarded to a node. Each client reconnects, so it outlasts a lost link."""

    def __init__(self, client: ClusterClient, node: Node, remote_port: int) -> None:
        self.node = node
        self.remote_port = remote_port
        self.local_port = 0
        self._connections, self._progress = client.connections, client.progress
        self._server: asyncio.Server | None = None
        self._clients: set[asyncio.Task[None]] = set()

    async def open(self, local_port: int | None) -> None:
        """Starts listening: by default on the node's port number if that is free, else on any."""
        served = await self._is_served()
        try:
            await self._listen(self.remote_port if local_port is None else local_port)
            # A node on this machine would reach us and not its own server, for ever.
            if not served and self.local_port == self.remote_port and await self._is_served():
                await self.close()
                raise OSError(None, "the node is this machine, and needs the port itself")
        except OSError as error:
            if local_port is not None:
                reason = os.strerror(error.errno) if error.errno else error.strerror
                raise BadInput(
                    f"Cannot listen on local port {local_port}: {reason}.",
                    f"Choose another, as in `forward 0:{self.remote_port}` for any free one.",
                ) from None
            await self._listen(0)
        if not served:
            self._progress.warn(f"Nothing listens on port {self.remote_port} of {self.node} yet.")

    async def close(self) -> None:
        if self._server:
            self._server.close()
        self._server = None
        await cancel_all(self._clients)

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _listen(self, port: int) -> None:
        self._server = await asyncio.start_server(self._accept, LOOPBACK, port)
        self.local_port = self._server.sockets[0].getsockname()[1]

    async def _open_channel(self) -> "tuple[SSHReader[bytes], SSHWriter[bytes]]":
        connection = await self._connections.get(self.node)
        return await connection.open_connection("localhost", self.remote_port)

    async def _is_served(self) -> bool:
        import asyncssh

        try:
            (await self._open_channel())[1].close()
        except asyncssh.ChannelOpenError as error:
            if error.code == asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED:
                raise ClusterError(
                    f"The SSH server on {self.node} does not forward ports.",
                    "Set `AllowTcpForwarding yes` in its sshd_config.",
                ) from None
            return False
        return True

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._server is None:
            return writer.close()
        client = asyncio.create_task(self._serve(reader, writer))
        self._clients.add(client)
        client.add_done_callback(self._clients.discard)
        client.add_done_callback(lambda _: writer.close())

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        failures: tuple[type[Exception], ...] = (MusterError, *broken())
        try:
            far_reader, far_writer = await self._open_channel()
        except failures as error:
            self._progress.warn(f"Cannot reach port {self.remote_port} of {self.node}: {error}")
            return
        try:
            with suppress(*broken()):
                await gather_or_cancel([_relay(reader, far_writer), _relay(far_reader, writer)])
        finally:
            far_writer.close()


async def _relay(reader: Any, writer: Any) -> None:
    while data := await reader.read(1 << 18):
        writer.write(data)
        await writer.drain()
    writer.write_eof()


class Forward(Blocking[AsyncForward], AbstractContextManager["Forward"]):
    """A local port forwarded to a node, open until it or its `Cluster` is closed."""

    def __init__(self, inner: AsyncForward, loop: LoopThread) -> None:
        super().__init__(inner, loop)
        self.node = inner.node
        self.local_port = inner.local_port
        self.remote_port = inner.remote_port

    def close(self) -> None:
        if not self._loop.closed:
            self._loop.run(self._inner.close())

    def __exit__(self, *_: object) -> None:
        self.close()


async def open_forward(
    client: ClusterClient, port: int, on: str | None, local_port: int | None
) -> AsyncForward:
    for number in (port, local_port or port):  # a local port of 0 means any
        if not 1 <= number <= 65535:
            raise BadInput(f"{number} is not a port.", "Give a number from 1 to 65535.")
    await client.connect(node := await client.select_one(on))
    forward = AsyncForward(client, node, port)
    try:
        await forward.open(local_port)
    except BaseException:
        await forward.close()
        raise
    return forward
