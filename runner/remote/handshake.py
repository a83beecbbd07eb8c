"""One SSH handshake along a route, and what to tell the user when it fails."""

import asyncio
import errno
import os
import shlex
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from typing import Any

import asyncssh

from infra.model.errors import BadInput, ClusterError
from runner.remote import keys
from runner.remote.errors import HandshakeDropped, Unreachable
from runner.remote.routes import Route, config_flags

Connection = asyncssh.SSHClientConnection

_DROPPED = (asyncssh.ConnectionLost, ConnectionResetError, BrokenPipeError)
_OPTIONS: dict[str, Any] = {
    "config": None,
    "keepalive_interval": 5,
    "keepalive_count_max": 4,
    "request_pty": False,
    "encryption_algs": "^aes128-gcm@openssh.com",  # the fastest from Python
    "compression_algs": "^none",
}


class _Proxy(asyncssh.SSHClient):
    """A proxy command that ends with its connection.

    asyncssh's own would mix what the command says on standard error into the SSH stream.
    """

    def __init__(self, command: str) -> None:
        self.socket, theirs = socket.socketpair()
        self.complaint = ""
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", command],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._errors,
                start_new_session=True,
            )

    def connection_lost(self, exc: Exception | None) -> None:
        if self._errors.closed:
            return
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        with self._errors:
            self._errors.seek(0)
            said = self._errors.read().decode(errors="replace").strip()
        self.complaint = " ".join(said.splitlines()[-2:])


async def handshake(name: str, route: Route, tunnel: Connection | None) -> Connection:
    proxy = None
    try:
        options = _OPTIONS | keys.trusted(route) | keys.offered(route)
        options["connect_timeout"] = route.connect_timeout
        if tunnel:
            options["tunnel"] = tunnel
        elif route.proxy_command:
            proxy = started = _Proxy(route.proxy_command)
            options.update(sock=proxy.socket, client_factory=lambda: started)
        return await asyncssh.connect(route.host, route.port, username=route.user, **options)
    except BaseException as error:
        if proxy:
            proxy.connection_lost(None)
            await asyncio.sleep(0)  # the loop lets go of the socket first
            proxy.socket.close()
        if isinstance(error, asyncssh.Error | OSError | EOFError | ValueError):
            raise _explain(name, route, error, proxy.complaint if proxy else "") from None
        raise


def _explain(name: str, route: Route, error: Exception, proxy_said: str) -> Exception:
    ssh = shlex.join(["ssh", *config_flags(route.config), route.name])
    if isinstance(error, asyncssh.HostKeyNotVerifiable):
        if route.host_keys is None:
            return ClusterError(
                f"Refusing {name}: its host key is not among your known hosts.",
                f"Check the key, and add it to {route.known_hosts[0]}, as `{ssh}` offers to. "
                "No SSH setting turns this check off.",
            )
        return ClusterError(
            f"Refusing {name}: the host key at {route.host} is not the one pinned for it.",
            "Another machine may be answering there. If its key was changed, replace the node.",
        )
    if isinstance(error, asyncssh.PermissionDenied):
        if route.private_key:  # a new machine answers before it has installed the key
            return Unreachable(f"it refuses the stack's key for user {route.user}")
        return ClusterError(
            f"{name} refuses your SSH keys for user {route.user}.",
            f"Check that `{ssh}` logs in without a prompt. A locked key needs `ssh-add`.",
        )
    if isinstance(error, ValueError):
        return BadInput(
            f"Cannot use the SSH settings for {name}: {error}", "Correct your SSH config."
        )
    if getattr(error, "errno", None) == errno.EMFILE:
        return error  # our own limit, which says nothing of the node
    if isinstance(error, _DROPPED):
        if proxy_said:
            passing = "closed by" in proxy_said or "reset by" in proxy_said
            return (HandshakeDropped if passing else Unreachable)(
                f"its proxy command said: {proxy_said}"
            )
        return HandshakeDropped("it closes every SSH connection before the handshake")
    timed_out = getattr(error, "errno", None) == errno.ETIMEDOUT or "timed out" in str(error)
    if timed_out or isinstance(error, TimeoutError):
        return Unreachable(f"SSH to {route.host} timed out", timed_out=True)
    if isinstance(error, OSError) and error.errno:
        reason = os.strerror(error.errno) if error.errno > 0 else error.strerror
        return Unreachable(f"SSH to {route.host} failed: {reason}")
    return Unreachable(f"SSH to {route.host} failed: {error}")
