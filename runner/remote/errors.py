"""The errors of an SSH connection."""

from infra.model.errors import MusterError
from runner.domain.errors import NodeNotReady
from runner.domain.node import Node


class Unreachable(NodeNotReady):
    """A node could not be reached over SSH, which may pass."""

    def __init__(self, reason: str, timed_out: bool = False) -> None:
        super().__init__(reason)
        self.timed_out = timed_out


class HandshakeDropped(Unreachable):
    """The server dropped the handshake. A busy one does so at random, so it is worth a retry."""


def broken() -> tuple[type[Exception], ...]:
    """What a dying connection raises. A function, so that only those who connect load asyncssh."""
    import asyncssh

    return asyncssh.Error, OSError, EOFError


def error_about(node: Node, error: MusterError) -> str:
    """The error's text, which names the node."""
    if isinstance(error, NodeNotReady):
        return f"{node.name}: {error}."
    return str(error) if node.name in error.message else f"{node.name}: {error}"
