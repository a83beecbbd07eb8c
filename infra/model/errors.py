"""The errors that users see. Each prints as one message, with its fix and no traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class MusterError(Exception):
    """An error for the user: what went wrong and where (`message`), and what to do (`fix`)."""

    exit_code = 125

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(message, fix)
        self.message = message
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.message}\n{self.fix}" if self.fix else self.message


class BadInput(MusterError):
    """A request that cannot work as given. Nothing was created."""

    exit_code = 2


class ClusterError(MusterError):
    """A sound request that the machines, the network or AWS failed."""

    exit_code = 125


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or lists them when none is near."""
    options = sorted(choices)
    by_folded = {option.casefold(): option for option in options}
    if nearest := get_close_matches(word.casefold(), by_folded, n=1):
        return f"Did you mean '{by_folded[nearest[0]]}'?"
    shown = ", ".join(options[:30]) + (", ..." if len(options) > 30 else "")
    return f"Choose from: {shown}." if options else ""


class PoolRefused(BadInput):
    """A pool cannot be planned as it stands. Another zone, type or market might do."""

    def __init__(self, pool: str, message: str, fix: str = "", over_quota: bool = False) -> None:
        super().__init__(message, fix)
        self.pool = pool
        self.over_quota = over_quota


class KeyRefused(BadInput):
    """One of a pool's keys cannot be planned. The message begins with that key."""


@contextmanager
def in_pool(name: str) -> Iterator[None]:
    """Turns a `KeyRefused` inside into the `PoolRefused` that names its pool."""
    try:
        yield
    except KeyRefused as error:
        raise PoolRefused(name, f"pools.{name}.{error.message}", error.fix) from None
