"""`extend` and `allow`: the two changes to a stack that go around Pulumi and survive it."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from infra.model.durations import parse_duration
from infra.model.errors import BadInput
from runner.domain.backend import Backend, StackBackend
from runner.domain.status import on_aws
from runner.progress import Progress

Span = str | float | timedelta
"""`2h`, or seconds."""


@dataclass(frozen=True)
class Allowed:
    cidr: str | None
    """None where there is no firewall to open."""
    until: datetime | None


def seconds_in(span: Span, least: float = 0) -> float:
    if isinstance(span, timedelta):
        span = span.total_seconds()
    try:
        seconds = parse_duration(span if isinstance(span, str) else f"{span:f}s")
    except ValueError as error:
        raise BadInput(f"{error}.") from None
    if seconds < least:
        raise BadInput(f"{seconds:g}s is too short.", f"Give {least:g}s or more.")
    return seconds


async def extend(backend: Backend, by: Span) -> datetime:
    added, aws = timedelta(seconds=round(seconds_in(by, least=1))), on_aws(backend)
    if aws is None:
        raise BadInput(f"There is no deadline on {backend.name}.", "Only a stack on AWS has one.")
    from infra.aws.schedules import postpone
    from runner.backends.aws.calls import call_aws_shielded

    await aws.capacity.check_deadline()
    if (deadline := await aws.deadline()) is None:
        raise BadInput(
            f"There is no deadline on {backend.name}.", f"Set `ttl`, and run `up {backend.flags}`."
        )
    await call_aws_shielded(postpone, aws.account, aws.aws, deadline + added)
    return deadline + added


async def allow(
    backend: Backend, address: str | None, duration: Span, progress: Progress
) -> Allowed:
    until = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=seconds_in(duration, 60))
    cidr = None if address is None else _cidr(address)
    if not isinstance(backend, StackBackend):
        raise BadInput(f"The firewall of {backend.name} is not Muster's to open.")
    if (aws := on_aws(backend)) is None:
        return Allowed(None, None)
    from infra.aws.lookups import caller_address
    from infra.aws.schedules import admit
    from runner.backends.aws.calls import call_aws_shielded

    if cidr is None and aws.aws.access != "private":
        cidr = await asyncio.to_thread(caller_address)
    if cidr is None:
        raise BadInput(
            "The address that your SSH comes from could not be found.",
            f"Give it, as in `allow {backend.flags} 203.0.113.7`.",
        )
    if cidr.endswith("/0"):
        progress.warn("This opens SSH to the whole internet.")
    port = aws.output.ssh_port
    return Allowed(cidr, await call_aws_shielded(admit, aws.account, aws.aws, port, cidr, until))


def _cidr(address: str) -> str:
    from pydantic import TypeAdapter, ValidationError

    from infra.model.values import Cidr

    try:
        return str(TypeAdapter(Cidr).validate_python(address))
    except ValidationError as error:
        raise BadInput(error.errors()[0]["msg"].removeprefix("Value error, ") + ".") from None
