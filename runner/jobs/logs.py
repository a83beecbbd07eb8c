"""Reading a job's log, and remembering how far it has been shown."""

import asyncio

from runner.domain.records import Attempt
from runner.domain.store import StoreError
from runner.jobs.ledger import Ledger
from runner.node import logformat
from runner.output import Output

Cursor = dict[tuple[int, int], int]
"""(attempt, node rank) → how much of that log has been shown."""


async def show_stored(ledger: Ledger, attempt: Attempt, cursor: Cursor, output: Output) -> None:
    """The rest of the logs of an attempt that is over."""
    for rank, member in enumerate(attempt.nodes):
        while True:
            offset = cursor.get((attempt.number, rank), 0)
            frames, size = decode(await ledger.log(attempt.number, rank, offset))
            if not size:
                break
            cursor[attempt.number, rank] = offset + size
            await asyncio.to_thread(output.write, member.name, frames)
    await asyncio.to_thread(output.flush, True)


def decode(data: bytes) -> tuple[list[logformat.Frame], int]:
    try:
        return logformat.decode(data)
    except ValueError as error:
        raise StoreError(f"Cannot read the job's log: {error}.", "Upgrade Muster.") from None
