"""`put` and `get`: copying a file or folder to or from every node, through their agents."""

import asyncio
import os
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

from infra.model.errors import BadInput, ClusterError, MusterError
from infra.model.paths import PathLike
from runner.concurrency import cancel_all, gather_or_cancel
from runner.domain.node import Node
from runner.domain.results import Copied
from runner.node.copy_stream import BadStream, Transfer, name_of
from runner.node.protocol import CopyReport
from runner.progress import waiting
from runner.remote.agent import IN_FLIGHT, AgentClient, NodeError, send_chunks
from runner.remote.client import ClusterClient, On
from runner.remote.errors import error_about
from runner.text import plural

_COPIES_AT_ONCE = 16
_ENDED_WITHIN = 10.0


async def put(
    client: ClusterClient, source: PathLike, destination: PathLike, on: On
) -> list[Copied]:
    local, remote = os.fspath(source), _path_on_nodes(destination)
    _check_source(local)

    async def locate(node: Node, agent: AgentClient) -> Copied:
        return Copied(node, await agent.locate_copy(remote, name_of(local)))

    async def send(node: Node, agent: AgentClient) -> Copied:
        path = str(places[node].path)
        packed, unpacked = await copy_tree(node, agent, path, Transfer.packing(local), to_node=True)
        return Copied(node, path, unpacked["files"], unpacked["size"], tuple(packed["skipped"]))

    # All decide first. On a shared disk, one would take another's copy for the folder to fill.
    places = {each.node: each for each in await _on_each(client, await client.select(on), locate)}
    sent = await _on_each(client, [node for node in places if not places[node].error], send)
    return list((places | {each.node: each for each in sent}).values())


async def get(client: ClusterClient, source: PathLike, folder: PathLike, on: On) -> list[Copied]:
    remote = _path_on_nodes(source)
    _check_folder(Path(folder))

    async def receive(node: Node, agent: AgentClient) -> Copied:
        here = Transfer.unpacking(str(Path(folder, node.name)))
        packed, saved = await copy_tree(node, agent, remote, here, to_node=False)
        return Copied(node, saved["path"], saved["files"], saved["size"], tuple(packed["skipped"]))

    return await _on_each(client, await client.select(on), receive)


async def copy_tree(
    node: Node, agent: AgentClient, path: str, here: Transfer, to_node: bool
) -> tuple[CopyReport, CopyReport]:
    """Passes the stream from the end that packs to the other, and returns both their reports."""
    copy_id = os.urandom(8).hex()
    try:
        await agent.begin_copy(copy_id, path, packs=not to_node)
        if to_node:
            whole = await send_chunks(
                here.read, lambda number, data: agent.write_copy(copy_id, number, payload=data)
            )
        else:
            whole = await _receive(agent, copy_id, here)
    except BaseException:
        with suppress(OSError):
            await asyncio.to_thread(here.finish)
        with suppress(MusterError, TimeoutError):
            await asyncio.wait_for(agent.end_copy(copy_id), _ENDED_WITHIN)
        raise
    ours, theirs = await asyncio.gather(
        asyncio.to_thread(here.finish), agent.end_copy(copy_id), return_exceptions=True
    )
    packed, unpacked = (ours, theirs) if to_node else (theirs, ours)
    # One end's failure fails the other too, and only the first says why.
    for result in (packed, unpacked) if whole else (unpacked, packed):
        if isinstance(result, BaseException):
            raise _explain(result, node, to_node)
    return cast(CopyReport, packed), cast(CopyReport, unpacked)


async def _receive(agent: AgentClient, copy_id: str, here: Transfer) -> bool:
    """Takes in the node's stream, and returns whether this end took all of it."""
    asked = deque(asyncio.create_task(agent.read_copy(copy_id, n)) for n in range(IN_FLIGHT))
    number = 0
    try:
        while data := (await asked.popleft())["payload"]:
            asked.append(asyncio.create_task(agent.read_copy(copy_id, number + IN_FLIGHT)))
            if not await asyncio.to_thread(here.write, number, data):
                return False
            number += 1
        return True
    finally:
        await cancel_all(asked)


def _explain(error: BaseException, node: Node, to_node: bool) -> BaseException:
    if isinstance(error, NodeError):
        return (BadInput if error.missing else ClusterError)(f"{error.message}.")
    if isinstance(error, BadStream):
        return ClusterError(f"Refusing the copy from {node.name}: it sent {error}.")
    if isinstance(error, OSError) and to_node:
        return BadInput(f"Cannot read {error}.", "Check the path.")
    if isinstance(error, OSError):
        return ClusterError(f"Cannot save the copy from {node.name}: {error}.")
    return error


async def _on_each(
    client: ClusterClient,
    nodes: Sequence[Node],
    copy: Callable[[Node, AgentClient], Awaitable[Copied]],
) -> list[Copied]:
    turns, left = asyncio.Semaphore(_COPIES_AT_ONCE), set(nodes)

    async def one(node: Node) -> Copied:
        try:
            await client.connect(node)
            async with turns:
                client.progress.waiting(f"Copying: {plural(len(left), 'node')} to go")
                return await copy(node, await client.agent(node))
        except MusterError as error:
            return Copied(node, exit_code=error.exit_code, error=error_about(node, error))
        finally:
            left.discard(node)

    with waiting(client.progress):
        return await gather_or_cancel(map(one, nodes))


def _path_on_nodes(path: PathLike) -> str:
    """Refuses an empty path: an unset shell variable must not mean the node's whole home."""
    if not (text := os.fspath(path)) or "\0" in text:
        raise BadInput("The path on the nodes is empty or not a path.", "Write `~` for the home.")
    return text


def _check_source(source: str) -> None:
    try:
        if os.path.isdir(source):
            os.listdir(source)
        elif os.path.isfile(source):
            open(source, "rb").close()
        else:
            os.stat(source)
            raise OSError(None, "Not a file or a folder", source)
    except OSError as error:
        raise BadInput(f"Cannot read {source}: {error.strerror}.", "Check the path.") from None


def _check_folder(folder: Path) -> None:
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise BadInput(f"{nearest} is not a folder that you can write to.", "Choose another.")
