"""Moves code and stored objects between here and one node, through its agent."""

import asyncio
import os
import tempfile
import zlib
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from runner.node.workspace import snapshot as blobs
from runner.progress import Progress
from runner.remote.agent import AgentClient
from runner.remote.workdir import Snapshot
from runner.text import format_bytes

_CHUNK = 1 << 20
_IN_FLIGHT = 4


def pack(snapshot: Snapshot, wanted: Iterable[str], out: IO[bytes]) -> None:
    with tempfile.NamedTemporaryFile() as listing:
        listing.write(snapshot.listing)
        listing.flush()
        sources = {**snapshot.sources, snapshot.id: listing.name}
        blobs.pack(out, [(name, Path(sources[name])) for name in wanted])


async def send_snapshot(agent: AgentClient, snapshot: Snapshot, progress: Progress) -> None:
    """Only what the node lacks. The job's other nodes get it from this one."""
    missing = await agent.missing_blobs(snapshot.id)
    if missing is None:
        missing = await agent.missing_blobs(snapshot.id, payload=zlib.compress(snapshot.listing, 1))
    if missing:
        with tempfile.TemporaryFile() as file:
            await asyncio.to_thread(pack, snapshot, missing, file)
            await send_archive(agent, file, progress)


async def send_archive(agent: AgentClient, file: IO[bytes], progress: Progress) -> None:
    name = f"incoming/{os.urandom(8).hex()}"
    progress.waiting(f"Sending code ({format_bytes(file.seek(0, os.SEEK_END))})")
    await send_file(agent, file, name)
    await agent.unpack(name)
    progress.waiting(None)


async def send_file(agent: AgentClient, file: IO[bytes], path: str) -> None:
    """`path` is within the node's own folder."""
    file.seek(0)
    await agent.write(path, 0, payload=file.read(_CHUNK))
    sending: deque[asyncio.Task[None]] = deque()
    try:
        while chunk := file.read(_CHUNK):
            offset = file.tell() - len(chunk)
            sending.append(asyncio.create_task(agent.write(path, offset, payload=chunk)))
            if len(sending) == _IN_FLIGHT:
                await sending.popleft()
    finally:
        errors = await asyncio.gather(*sending, return_exceptions=True)
    for error in filter(None, errors):
        raise error


async def receive_file(agent: AgentClient, path: str, file: IO[bytes]) -> None:
    size = _CHUNK * _IN_FLIGHT
    while file.write((await agent.read(path, file.tell(), size))["payload"]) == size:
        pass
