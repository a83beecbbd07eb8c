"""The data that passes between the runner and the supervisors. All of it is plain JSON."""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypedDict

VERSION = 1

Cause = Literal[
    "exception",
    "exit",
    "host_oom",
    "gpu_oom",
    "signal",
    "disk_full",
    "setup",
    "launcher",
    "hang",
    "timeout",
    "deadline",
    "spot_reclaim",
    "node_lost",
    "shutdown",
    "supervisor",
    "store",
    "cancelled",
]
Phase = Literal["preparing", "ready", "running", "finished", "ended", "done"]
"""`finished`: its ranks are over. `ended`: no process is left. `done`: its results are sent."""


class ProcessSpec(TypedDict):
    """Something that the supervisor starts. Its `{placeholders}` are filled on the node."""

    argv: list[str]
    env: dict[str, str]


class Rank(TypedDict):
    rank: int
    env: dict[str, str]


class LaunchPlan(TypedDict):
    """A launcher's plan for one node. It holds none of the user's text."""

    ranks: list[Rank]
    launchers: list[ProcessSpec]
    services: list[ProcessSpec]
    """Must stay up for as long as the job runs."""
    env: dict[str, str]
    defaults: dict[str, str]
    """Variables that the node or the job may set otherwise."""
    rank_variable: list[str]
    """Where a started process finds its rank: the first of these that is set."""
    ports: list[str]
    files: dict[str, str]
    tokens: list[str]
    """Variables that get a secret, new for each attempt and the same on all its nodes."""
    mpi_hosts: list[str]
    """What mpirun calls the job's nodes, in order."""


class Peer(TypedDict):
    name: str
    address: str


class SetupSpec(TypedDict):
    script: str
    project: str
    stamp: str


class ContainerSpec(TypedDict):
    image: str
    engine: str
    args: list[str]


class AwsSettings(TypedDict):
    region: str
    store_region: str
    instance_id: str
    deadline_parameter: str
    spot: bool
    protect_in_group: str | None


class Limits(TypedDict):
    timeout: float | None
    hang_timeout: float | None
    grace: float
    deadline_grace: float
    lost_after: float


class Task(TypedDict):
    version: int
    job_id: str
    attempt: int
    node: Peer
    node_rank: int
    nodes: list[str]
    chief_address: str
    slots: int
    node_slots: int
    accelerator: str | None
    accelerators: int
    gpus: list[int] | None
    """The only GPUs that may be used, where the user listed them."""
    efa_interfaces: int
    command: list[str]
    env: dict[str, str]
    launch: LaunchPlan
    snapshot: str
    keep_code: bool
    setup: SetupSpec | None
    activate: str | None
    container: ContainerSpec | None
    limits: Limits
    restarts_left: int
    leave: bool
    """The node is to remove itself once the job has ended."""
    store: str | None
    """None where the node cannot reach the store, and keeps results for a runner to collect."""
    aws: AwsSettings | None


class StartRequest(TypedDict):
    """What a supervisor gets on its standard input. Only `task` is ever recorded."""

    task: Task
    ports: dict[str, int]
    secrets: dict[str, str]
    identity: str
    """The attempt's TLS key and certificate, which all its supervisors share."""


class FailureReport(TypedDict):
    node: str
    rank: int | None
    cause: Cause
    exit_code: int | None
    signal: int | None
    excerpt: str
    echo: bool
    """Its output blames a peer, so it is likely a consequence and not the cause."""
    after_stop: bool


class NodeStatus(TypedDict):
    version: int
    phase: Phase
    succeeded: bool
    failures: list[FailureReport]
    """This node's own. On the job's first node, every node's, in their order of arrival."""
    stacks: dict[str, str]
    warnings: list[str]
    log_size: int


def failure(
    node: str, cause: Cause, excerpt: str = "", exit_code: int | None = None
) -> FailureReport:
    return FailureReport(
        node=node,
        rank=None,
        cause=cause,
        exit_code=exit_code,
        signal=None,
        excerpt=excerpt,
        echo=False,
        after_stop=False,
    )


def new_status() -> NodeStatus:
    return NodeStatus(
        version=VERSION,
        phase="preparing",
        succeeded=False,
        failures=[],
        stacks={},
        warnings=[],
        log_size=0,
    )


def fill(template: str, values: dict[str, str]) -> str:
    return re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), template)


SIZES = struct.Struct(">II")


def encode(message: object, payload: bytes = b"") -> bytes:
    text = json.dumps(message).encode()
    return SIZES.pack(len(text), len(payload)) + text + payload


async def receive(read_exactly: Callable[[int], Awaitable[bytes]]) -> tuple[Any, bytes]:
    text_size, payload_size = SIZES.unpack(await read_exactly(SIZES.size))
    message = json.loads(await read_exactly(text_size))
    return message, await read_exactly(payload_size) if payload_size else b""
