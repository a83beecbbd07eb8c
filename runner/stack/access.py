"""`extend` and `allow`: the two changes to a stack that go around Pulumi and survive it."""

from datetime import UTC, datetime, timedelta

from infra.model.durations import parse_duration
from infra.model.errors import BadInput
from runner.domain.backend import Backend
from runner.domain.results import Allowed
from runner.progress import Progress

Span = str | float | timedelta
"""`2h`, or seconds."""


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
    return await backend.extend(timedelta(seconds=round(seconds_in(by, least=1))))


async def allow(
    backend: Backend, address: str | None, duration: Span, progress: Progress
) -> Allowed:
    until = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=seconds_in(duration, 60))
    return await backend.allow(None if address is None else _cidr(address), until, progress)


def _cidr(address: str) -> str:
    from pydantic import TypeAdapter, ValidationError

    from infra.model.values import Cidr

    try:
        return str(TypeAdapter(Cidr).validate_python(address))
    except ValidationError as error:
        raise BadInput(error.errors()[0]["msg"].removeprefix("Value error, ") + ".") from None
