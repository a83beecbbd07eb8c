"""Answers the runner's requests over one SSH channel. It keeps no state, and jobs outlive it."""

from __future__ import annotations

import json
import os
import shutil
import sys
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

from . import claims, disk, facts, protocol, stacks
from .fork_server import ForkServer
from .paths import JobKeys, NodeDir
from .protocol import StartRequest
from .workspace import snapshot

_CHUNK = 1 << 20


class Agent:
    """Each public method is a request. One that returns a tuple ends it with raw bytes."""

    def __init__(self, node: NodeDir) -> None:
        self._node = node
        self._fork_server = ForkServer()

    def boot(self) -> dict[str, str]:
        return facts.boot_state()

    def facts(self, accelerators: bool) -> dict[str, Any]:
        return facts.describe(accelerators)

    def examine(self, peers: dict[str, list[Any]], activate: str) -> dict[str, Any]:
        from .health import examine

        return examine(self._node, peers, activate)

    def listen(self) -> int:
        from .health import listen

        return listen()

    def clock(self) -> float:
        return time.time()

    def check_store(self, url: str, region: str, job_id: str) -> None:
        from .outputs.uploader import open_store

        store, key = open_store(url, region), f"{JobKeys(job_id).root}probe-{self._node.root.name}"
        store.put(key, b"")
        store.delete(key)

    def claim(
        self, job_id: str, attempt: int, slots: int, total: int, ports: list[str]
    ) -> dict[str, Any]:
        self._recover_orphans()
        return claims.claim(self._node.attempt(job_id, attempt), slots, total, ports)

    def release(self, job_id: str, attempt: int) -> None:
        claims.release_lease(self._node.attempt(job_id, attempt))

    def claims(self) -> dict[str, Any]:
        self._recover_orphans()
        return claims.describe(self._node)

    def drain(self, force: bool) -> list[str]:
        self._recover_orphans()
        return claims.drain(self._node, force)

    def keep(self) -> None:
        """A waiting job counts on this node, so it must not leave for being idle."""
        (self._node.claims / "last-busy").touch()

    def undrain(self) -> None:
        claims.undrain(self._node)

    def missing_blobs(self, snapshot_id: str, payload: bytes = b"") -> list[str] | None:
        return snapshot.missing(self._node, snapshot_id, payload)

    def unpack(self, path: str) -> None:
        with self._path(path).open("rb") as pack:
            snapshot.unpack(self._node, pack)
        self._path(path).unlink()

    def start(self, start: StartRequest) -> dict[str, Any]:
        """Starts the attempt unless it has started. Gives its identity, if it still runs."""
        task = start["task"]
        attempt = self._node.attempt(task["job_id"], task["attempt"])
        if not attempt.start.exists():
            if "busy" in claims.claim(attempt, task["slots"], task["node_slots"], []):
                return {"busy": True, "identity": None}
            self._fork_server.guardian(attempt, start)
        give_up = time.monotonic() + 10  # a rival's start may be under way
        while not attempt.start.exists() and time.monotonic() < give_up:
            time.sleep(0.02)
        try:
            return {"busy": False, "identity": attempt.run.identity.read_text()}
        except FileNotFoundError:
            return {"busy": False, "identity": None}

    def follow(
        self, job_id: str, attempt: int, offset: int | None, known: int, wait: float
    ) -> tuple[dict[str, Any], bytes]:
        """Waits until the log passes `offset` or the status is not the `known` one."""
        paths = self._node.attempt(job_id, attempt)
        if claims.is_orphan(paths):
            self._fork_server.guardian(paths, None)
        give_up = time.monotonic() + wait
        while True:
            status_file, log = _stat(paths.status), _stat(paths.log)
            stamp = sum(status_file)
            grown = offset is not None and log.size > offset
            if grown or stamp != known or time.monotonic() >= give_up:
                break
            quiet_for = time.time() - max(status_file.modified, log.modified) / 1e9
            time.sleep(min(max(quiet_for / 8, 0.01), 0.5))
        # The status first: once it says `done`, the log that is read after it is whole.
        status = disk.read_json(paths.status) if stamp != known else None
        data = disk.read_range(paths.log, offset, _CHUNK) if stamp and offset is not None else b""
        return {"stamp": stamp, "status": status}, data

    def tell(self, job_id: str, attempt: int, event: dict[str, Any]) -> bool:
        """Passes an event to the attempt's supervisor. False if none is listening."""
        try:
            events = self._node.attempt(job_id, attempt).run.events
            pipe = os.open(events, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return False
        with open(pipe, "wb", buffering=0) as file:
            file.write(json.dumps(event).encode() + b"\n")
        return True

    def stacks(self, job_id: str, attempt: int) -> dict[str, str]:
        paths = self._node.attempt(job_id, attempt)
        return stacks.collect(paths) if paths.run_link.exists() else {}

    def read(self, path: str, offset: int, size: int) -> tuple[None, bytes]:
        return None, disk.read_range(self._path(path), offset, size)

    def write(self, path: str, offset: int, payload: bytes = b"") -> None:
        self._path(path).parent.mkdir(parents=True, exist_ok=True)
        with self._path(path).open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(payload)

    def forget_results(self, job_id: str) -> None:
        shutil.rmtree(self._node.results / JobKeys(job_id).root, ignore_errors=True)

    def forget(self, job_id: str) -> None:
        self.forget_results(job_id)
        shutil.rmtree(self._node.jobs / job_id, ignore_errors=True)
        claims.note_unsent(self._node, job_id, False)

    def _path(self, relative: str) -> Path:
        return self._node.root / relative

    def _recover_orphans(self) -> None:
        orphans = claims.orphans(self._node)
        for orphan in orphans:
            self._fork_server.guardian(orphan, None)
        give_up = time.monotonic() + 10
        while any(orphan.claim.exists() for orphan in orphans) and time.monotonic() < give_up:
            time.sleep(0.05)


class _Seen(NamedTuple):
    modified: int = 0
    inode: int = 0
    size: int = 0


def _stat(path: Path) -> _Seen:
    try:
        stat = os.stat(path)
    except FileNotFoundError:
        return _Seen()
    return _Seen(stat.st_mtime_ns, stat.st_ino, stat.st_size)


def serve(name: str) -> None:
    agent = Agent(NodeDir.named(name))
    requests, replies, replying = sys.stdin.buffer, sys.stdout.buffer, threading.Lock()

    def answer(request: dict[str, Any], payload: bytes) -> None:
        reply, data = {"id": request["id"]}, b""
        try:
            arguments = {**request["arguments"], **({"payload": payload} if payload else {})}
            result = getattr(agent, request["name"])(**arguments)
            reply["result"], data = result if isinstance(result, tuple) else (result, b"")
        except Exception as error:
            reply["error"] = str(error) or repr(error)
            reply["missing"] = isinstance(error, FileNotFoundError)
        with replying:
            replies.write(protocol.encode(reply, data))
            replies.flush()

    while len(sizes := requests.read(protocol.SIZES.size)) == protocol.SIZES.size:
        text_size, payload_size = protocol.SIZES.unpack(sizes)
        request, payload = json.loads(requests.read(text_size)), requests.read(payload_size)
        if len(payload) == payload_size:
            threading.Thread(target=answer, args=(request, payload), daemon=True).start()
    os._exit(0)  # requests that are still waiting have nobody to answer
