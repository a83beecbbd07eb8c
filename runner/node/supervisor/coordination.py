"""The first node's decisions, as a pure function of what every node last reported.

Both sides always send their whole state, so a message that is lost or repeated changes nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict

from ..causes import doubt
from ..protocol import Cause, FailureReport, Phase

CAUSE_TIMEOUT = 3.0
"""How long failures that look like consequences wait for their cause to show itself."""


class NodeReport(TypedDict):
    """What each node tells the first in every heartbeat."""

    phase: Phase
    failures: list[FailureReport]
    silent_for: float
    daemon_over: bool
    """The MPI daemon that this node was asked to start has ended."""


class Directive(TypedDict):
    """What the first node tells the others in every heartbeat."""

    go: bool
    stop: Cause | None
    sweep: bool
    """No rank is working anywhere, so launchers and services can go too."""
    over: bool


def pace(nodes: int) -> float:
    """Seconds between routine messages, so that whoever hears from all gets 32 a second at most."""
    return max(2.0, nodes / 32)


def no_directive() -> Directive:
    return Directive(go=False, stop=None, sweep=False, over=False)


def decide(
    previous: Directive,
    phases: Sequence[Phase | None],
    failures: Sequence[FailureReport],
    first_failure_age: float,
) -> Directive:
    """`phases` has an entry for each node that is not lost: None until it has reported."""
    stop = previous["stop"]
    if failures and not stop:
        likeliest = min(failures, key=doubt)
        if doubt(likeliest) == 0 or first_failure_age >= CAUSE_TIMEOUT:
            stop = likeliest["cause"]
    return Directive(
        go=previous["go"] or (not failures and all(phase == "ready" for phase in phases)),
        stop=stop,
        sweep=previous["sweep"] or all(phase in ("finished", "ended") for phase in phases),
        over=all(phase == "ended" for phase in phases),
    )


def is_hung(reports: Sequence[NodeReport | None], hang_timeout: float | None) -> bool:
    """Whether ranks are still running, and none on any node has written for that long."""
    if hang_timeout is None or not all(reports):
        return False
    running = [report for report in reports if report and report["phase"] == "running"]
    return bool(running) and min(report["silent_for"] for report in running) >= hang_timeout
