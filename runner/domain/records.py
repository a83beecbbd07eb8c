"""What the store keeps of a job. Each is written once, so no reader sees one change."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from runner.node.protocol import Cause

VERSION = 1
JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore", defer_build=True)


class Versioned(Stored):
    version: int = VERSION


class JobRecord(Versioned):
    """What was asked for: enough to run it again."""

    id: str
    name: str | None = None
    created: float
    cluster: str
    """The stack's creation id."""
    job: dict[str, Any]
    """Its keys, after flags and defaults. Secrets appear by name only."""
    command: list[str]
    code_hash: str
    commit: str | None = None
    dirty: bool = False
    """Whether the working directory differed from that commit."""
    setup: dict[str, str] | None = None
    nodes: int
    resumed_from: str | None = None
    down: bool = False
    queue: str | None = None
    priority: int = 0
    group: str | None = None
    marker: str | None = None
    """The key that lists it for the controller, until it has ended."""


class Failure(Stored):
    node: str
    rank: int | None = None
    cause: Cause
    excerpt: str = ""
    exit_code: int | None = None
    signal: int | None = None


class Verdict(Stored):
    """How one attempt ended."""

    failure: Failure | None = None
    followers: list[int] = Field(default_factory=list)
    """Ranks that ended only because of that failure."""
    others: list[Failure] = Field(default_factory=list)
    """Ranks that failed for reasons of their own, a little later."""
    stacks: dict[int, str] = Field(default_factory=dict)
    warnings: list[str] = Field(default_factory=list)
    lost: list[str] = Field(default_factory=list)
    """Nodes that a restart must do without."""


class AttemptNode(Stored):
    name: str
    pool: str
    slots: int
    processes: int
    instance_id: str | None = None
    instance_type: str | None = None
    image_id: str | None = None


class Attempt(Versioned):
    """Whoever stores this has won the right to start it. One with no nodes is a cancellation."""

    number: int
    started: float
    nodes: list[AttemptNode]
    ports: dict[str, int] = Field(default_factory=dict)
    previous: Verdict | None = None
    token: str = ""
    """Tells two racers' attempts apart."""


class Outcome(Verdict, Versioned):
    id: str
    state: JobState
    exit_code: int
    attempts: int
    ended: float

    @property
    def succeeded(self) -> bool:
        return self.state == "succeeded"

    def report(self) -> str:
        """The verdict as `launch` prints it."""
        from runner.domain.outcome import describe

        return describe(self)


class JobInfo(Stored):
    """A job as `jobs` lists it."""

    id: str
    name: str | None
    state: JobState
    attempts: int
    exit_code: int | None
    failure: Failure | None
    waiting: str | None
    """Why nothing is running, for a job that has not ended."""
    created: float
    ended: float | None
    stored_bytes: int
    command: list[str]
    commit: str | None
    dirty: bool
    code_hash: str
    nodes: list[AttemptNode]
    job: dict[str, Any]
    queue: str | None
    group: str | None
