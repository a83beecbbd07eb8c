"""What the library's calls on nodes, stacks and the queue return."""

from dataclasses import dataclass, field
from datetime import datetime

from runner.domain.node import Node


@dataclass(frozen=True)
class Copied:
    node: Node
    path: str | None = None
    """Where the copy is: on the node after `put`, and here after `get`."""
    files: int = 0
    size: int = 0
    skipped: tuple[str, ...] = ()
    """Sockets, pipes and devices."""
    exit_code: int = 0
    error: str | None = None


@dataclass(frozen=True)
class Result:
    node: Node
    exit_code: int
    """125 if the node could not be reached, and 124 if the time ran out; see `error`."""
    stdout_bytes: bytes = field(default=b"", repr=False)
    stderr_bytes: bytes = field(default=b"", repr=False)
    error: str | None = None

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


@dataclass(frozen=True)
class Scaled:
    pool: str
    size: int
    added: list[Node]
    removed: list[Node]


@dataclass(frozen=True)
class Allowed:
    cidr: str | None
    """None where there is no firewall to open."""
    until: datetime | None


@dataclass(frozen=True)
class Resource:
    kind: str
    id: str

    def __str__(self) -> str:
        return f"{self.kind} {self.id}"


@dataclass
class Teardown:
    stack: str
    store: str | None = None
    """Where the results still are."""
    stopped_jobs: list[str] = field(default_factory=list)
    swept: list[Resource] = field(default_factory=list)
    """What Pulumi had no record of, or could not delete."""
    left: list[Resource] = field(default_factory=list)


@dataclass(frozen=True)
class QueueState:
    controller_alive: bool
    waiting: dict[str, int]
    """Why → how many jobs wait for that reason."""
    running: int
