"""How an SSH connection fails."""

from runner.domain.backend import NodeNotReady


class Unreachable(NodeNotReady):
    def __init__(self, reason: str, timed_out: bool = False) -> None:
        super().__init__(reason)
        self.timed_out = timed_out


class HandshakeDropped(Unreachable):
    """A busy server drops handshakes at random, so this is worth another try."""


def broken() -> tuple[type[Exception], ...]:
    """What a dying connection raises. A function, so that only those who connect load asyncssh."""
    import asyncssh

    return asyncssh.Error, OSError, EOFError
