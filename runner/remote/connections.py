"""One SSH connection per node, made on demand, checked against a host key, and reused."""

import asyncio
import errno
import os
import random
import re
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

import asyncssh

from infra.model.errors import BadInput, ClusterError
from runner.cluster.node import Node
from runner.cluster.source import Login, NotYet, Source

Connection = asyncssh.SSHClientConnection
Session = asyncssh.SSHClientProcess[bytes]
BROKEN = (asyncssh.Error, OSError, EOFError)

_HANDSHAKES_AT_ONCE = 32
_HANDSHAKE_TRIES = 12
_CHANNELS_AT_ONCE = 8  # OpenSSH allows ten, and the agent and SFTP need one each


class Unreachable(NotYet):
    def __init__(self, reason: str, timed_out: bool = False) -> None:
        super().__init__(reason)
        self.timed_out = timed_out


class Connections:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._open: dict[str, Connection] = {}
        self._dialling: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._channels: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_CHANNELS_AT_ONCE)
        )
        self._handshakes = asyncio.Semaphore(_HANDSHAKES_AT_ONCE)
        self._failed: dict[str, tuple[float, Unreachable]] = {}

    async def get(self, node: Node) -> Connection:
        """Raises `NotYet` for what may pass, and another `MusterError` for what will not."""
        loop = asyncio.get_running_loop()
        asked = loop.time()
        async with self._dialling[node.name]:
            if node.name not in self._open or self._open[node.name].is_closed():
                # All who queued behind one try share its failure, as for a gateway that is down.
                if node.name in self._failed and self._failed[node.name][0] > asked:
                    raise self._failed[node.name][1]
                try:
                    self._open[node.name] = await self._dial(node)
                except Unreachable as error:
                    self._failed[node.name] = (loop.time(), error)
                    raise
            return self._open[node.name]

    async def start(self, node: Node, command: str) -> Session:
        """Starts `command` in the login shell, waiting if the server has no channel to spare."""
        for tries in range(600):
            try:
                return await (await self.get(node)).create_process(command, encoding=None)
            except asyncssh.ChannelOpenError as error:
                refusal = error
                await asyncio.sleep(min(0.02 * (tries + 1), 0.5))
        raise Unreachable(f"its SSH server opens no more channels ({refusal.reason})")

    @asynccontextmanager
    async def session(self, node: Node, command: str) -> AsyncIterator[Session]:
        async with self._channels[node.name]:
            session = await self.start(node, command)
            try:
                yield session
            finally:
                session.close()

    async def close(self) -> None:
        for connection in reversed(self._open.values()):  # a gateway was opened first
            connection.abort()
        await asyncio.gather(*(connection.wait_closed() for connection in self._open.values()))
        self._open.clear()

    async def _dial(self, node: Node) -> Connection:
        login = await self._source.login(node)
        options = _options(login)
        if login.gateway:
            try:
                options["tunnel"] = await self.get(login.gateway)
            except NotYet as error:
                timed_out = isinstance(error, Unreachable) and error.timed_out
                raise Unreachable(f"through the gateway: {error.message}", timed_out) from None
        for tries in range(1, _HANDSHAKE_TRIES + 1):
            try:
                async with self._handshakes:
                    return await asyncssh.connect(login.host, **options)
            except (asyncssh.ConnectionLost, ConnectionResetError, BrokenPipeError):
                # A busy server drops handshakes at random.
                await asyncio.sleep(random.uniform(0, min(0.1 * tries, 1)))
            except (*BROKEN, ValueError) as error:
                raise _explain(node, login, error) from None
        raise Unreachable("it closes every SSH connection before the handshake")


@cache
def _private_key(text: str) -> asyncssh.SSHKey:
    return asyncssh.import_private_key(text)


def _options(login: Login) -> dict[str, Any]:
    options: dict[str, Any] = {
        "config": list(login.config) or None,
        "connect_timeout": 20,
        "keepalive_interval": 5,
        "keepalive_count_max": 4,
        "agent_forwarding": False,
        "x11_forwarding": False,
        "request_pty": False,
    }
    given = {"port": login.port, "username": login.user}
    options.update({name: value for name, value in given.items() if value})
    if login.key_file:
        options["client_keys"] = [os.path.expanduser(login.key_file)]
    if login.private_key:
        options.update(
            client_keys=[_private_key(login.private_key)], agent_path=None, gss_host=None
        )
        options["encryption_algs"] = "^aes128-gcm@openssh.com"  # the fastest from Python
    if login.proxy_command:
        options["proxy_command"] = ["sh", "-c", f"exec {proxy_for(login)}"]
    if login.host_keys is not None:
        options["known_hosts"] = (
            [asyncssh.import_public_key(key) for key in login.host_keys],
            [],
            [],
        )
    return options


def proxy_for(login: Login) -> str:
    tokens = {"%h": login.host, "%p": str(login.port or 22), "%r": login.user or "", "%%": "%"}
    return re.sub(r"%[hpr%]", lambda match: tokens[match[0]], login.proxy_command or "")


def _explain(node: Node, login: Login, error: Exception) -> Exception:
    if isinstance(error, asyncssh.HostKeyNotVerifiable):
        if login.host_keys is None:
            return ClusterError(
                f"Refusing {node.name}: its host key is not among your known hosts.",
                f"Check the key and accept it by running `ssh {login.host}` once.",
            )
        return ClusterError(
            f"Refusing {node.name}: the host key at {login.host} is not the one pinned for it.",
            "Another machine may be answering there. If its key was changed, replace the node.",
        )
    if isinstance(error, asyncssh.PermissionDenied):
        if login.private_key:  # a new machine answers before it has installed the key
            return Unreachable(f"it refuses the stack's key for user {login.user}")
        return ClusterError(
            f"{node.name} refuses your SSH keys.",
            f"Check that `ssh {login.host}` logs in without a prompt.",
        )
    if isinstance(error, ValueError):
        return BadInput(
            f"Cannot use the SSH settings for {node.name}: {error}", "Correct your SSH config."
        )
    if isinstance(error, TimeoutError) or getattr(error, "errno", None) == errno.ETIMEDOUT:
        return Unreachable(f"SSH to {login.host} timed out", timed_out=True)
    if isinstance(error, OSError) and error.errno:
        reason = os.strerror(error.errno) if error.errno > 0 else error.strerror
        return Unreachable(f"SSH to {login.host} failed: {reason}")
    return Unreachable(f"SSH to {login.host} failed: {error}")
