"""`put` and `get` on one node: `trees.py` runs there, and its stream passes over one channel."""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from infra.model.errors import BadInput, ClusterError
from runner.concurrency import gather_or_cancel
from runner.domain.node import Node
from runner.remote import trees
from runner.remote.command import skip_greeting
from runner.remote.connections import Connections, Session
from runner.remote.errors import Unreachable, broken

_LOADER = (
    "import json,sys; source,request=json.loads(sys.stdin.buffer.readline()); "
    "exec(source); serve(*request)"
)
_PYTHON = f"exec python3 -I -S -c '{_LOADER}'"


@dataclass(frozen=True)
class Copied:
    node: Node
    path: str | None = None
    """Where the copy is: on the node after `put`, and here after `get`."""
    files: int = 0
    size: int = 0
    skipped: tuple[str, ...] = ()
    """Sockets, pipes and devices."""
    exit_code: int = 0
    error: str | None = None


def check_source(source: str) -> None:
    try:
        if os.path.isdir(source):
            os.listdir(source)
        elif os.path.isfile(source):
            open(source, "rb").close()
        else:
            os.stat(source)
            raise OSError(None, "Not a file or a folder", source)
    except OSError as error:
        raise _unreadable(error) from None


def check_folder(folder: Path) -> None:
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise BadInput(f"{nearest} is not a folder that you can write to.", "Choose another.")


async def locate(connections: Connections, node: Node, source: str, destination: str) -> str:
    """Where `cp` would put `source`."""

    async def nothing(session: Session, _: bytes) -> None:
        pass

    request = ["locate", destination, trees.name_of(source)]
    return str((await _ask(connections, node, request, nothing))["path"])


async def put(connections: Connections, node: Node, source: str, target: str) -> Copied:
    skipped: list[str] = []
    chunks = trees.pack(source, skipped)

    def read() -> bytes:
        try:
            return next(chunks, b"")
        except OSError as error:
            raise _unreadable(error) from None

    async def send(session: Session, _: bytes) -> None:
        with suppress(OSError):  # a node that stops reading says why in its report
            while (data := await asyncio.to_thread(read)) and session.returncode is None:
                session.stdin.write(data)
                await session.stdin.drain()
            session.stdin.write_eof()

    report = await _ask(connections, node, ["receive", target], send)
    return Copied(node, target, report["files"], report["size"], tuple(skipped))


async def get(connections: Connections, node: Node, source: str, folder: Path) -> Copied:
    unpacker = trees.Unpacker(str(folder / node.name))

    def here(step: Callable[..., None], *arguments: bytes) -> None:
        try:
            step(*arguments)
        except OSError as error:
            raise ClusterError(
                f"Cannot save the copy from {node.name}: {trees.reason_of(error)}."
            ) from None
        except trees.BadStream as error:
            raise ClusterError(f"Refusing the copy from {node.name}: it sent {error}.") from None

    async def receive(session: Session, first: bytes) -> None:
        here(unpacker.feed, first)
        while data := await session.stdout.read(trees.CHUNK):
            here(unpacker.feed, data)

    try:
        report = await _ask(connections, node, ["send", source], receive)
        here(unpacker.commit)
    finally:
        unpacker.discard()
    return Copied(node, unpacker.path, unpacker.files, unpacker.size, tuple(report["skipped"]))


async def _ask(
    connections: Connections,
    node: Node,
    request: list[str],
    transfer: Callable[[Session, bytes], Awaitable[None]],
) -> dict[str, Any]:
    token = os.urandom(12).hex()
    said = b""

    async def talk(session: Session) -> None:
        first, _ = await skip_greeting(session.stdout, token)
        if first is not None:
            await transfer(session, first)

    async def listen(session: Session) -> None:
        nonlocal said
        while data := await session.stderr.read(trees.CHUNK):
            said = (said + data)[-trees.CHUNK :]

    async with connections.session(node, _PYTHON) as session:
        with suppress(OSError):  # a login that ends at once is explained below
            session.stdin.write(json.dumps([_program(), [token, *request]]).encode() + b"\n")
        with suppress(*broken()):
            await gather_or_cancel([talk(session), listen(session), session.wait_closed()])
    if session.returncode is None:
        raise Unreachable("the connection was lost during the copy")
    return _report(node, said.decode(errors="replace").strip().rpartition("\n")[2])


def _report(node: Node, line: str) -> dict[str, Any]:
    try:
        report = dict(json.loads(line))
    except (ValueError, TypeError):
        raise ClusterError(
            f"Cannot copy on {node.name}: {line or 'the copying process ended'}",
            "It needs `python3` (3.9 or later) on PATH.",
        ) from None
    if "error" in report:
        raise (BadInput if report["missing"] else ClusterError)(
            f"On {node.name}: {report['error']}."
        )
    return report


def _unreadable(error: OSError) -> BadInput:
    return BadInput(f"Cannot read {trees.reason_of(error)}.", "Check the path.")


@cache
def _program() -> str:
    return Path(trees.__file__).read_text("utf-8")
