"""Trying again after a failure that may pass."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def retry(
    attempt: Callable[[], T], pauses: Iterable[float], when: Callable[[Exception], bool]
) -> T:
    """Calls `attempt`, and once more after each pause for as long as `when` accepts its error."""
    for pause in pauses:
        try:
            return attempt()
        except Exception as error:
            if not when(error):
                raise
        time.sleep(pause)
    return attempt()


async def retry_async(
    attempt: Callable[[], Awaitable[T]], pauses: Iterable[float], when: Callable[[Exception], bool]
) -> T:
    for pause in pauses:
        try:
            return await attempt()
        except Exception as error:
            if not when(error):
                raise
        await asyncio.sleep(pause)
    return await attempt()
