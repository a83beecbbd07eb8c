"""Asking nodes to take no more jobs, which whatever removes a node must do first."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from infra.model.errors import MusterError
from runner.concurrency import gather_or_cancel
from runner.domain.backend import NodeNotReady
from runner.domain.node import Node
from runner.jobs.job_store import JobStore
from runner.remote.client import ClusterClient
from runner.remote.errors import Unreachable
from runner.text import join_names, plural

ANSWER_WITHIN = 30.0
FLUSHED_WITHIN = 300.0
ASKED_AT_ONCE = 256
"""A node's time to answer must not run out while it waits for its turn to be dialled."""


@dataclass
class Drained:
    idle: list[Node] = field(default_factory=list)
    busy: dict[str, list[str]] = field(default_factory=dict)
    """Node → its jobs."""
    silent: dict[str, str] = field(default_factory=dict)
    """Node → why it could not be asked. It may be running a job."""

    @property
    def jobs(self) -> list[str]:
        return sorted({job for jobs in self.busy.values() for job in jobs})


async def _ask(client: ClusterClient, node: Node, name: str, **arguments: Any) -> Any:
    """One try: a node that is about to go is not worth waiting for."""
    try:
        async with asyncio.timeout(ANSWER_WITHIN):
            return await (await client.agent(node)).call(name, **arguments)
    except TimeoutError:
        raise Unreachable("it did not answer in time", timed_out=True) from None


async def drain(client: ClusterClient, nodes: Sequence[Node], force: bool = False) -> Drained:
    """Marks the nodes that have no job, and with `force` the others too."""
    drained, turns = Drained(), asyncio.Semaphore(ASKED_AT_ONCE)

    async def one(node: Node) -> None:
        try:
            async with turns:
                jobs = await _ask(client, node, "drain", force=force)
        except MusterError as error:
            if isinstance(error, Unreachable) or not isinstance(error, NodeNotReady):
                drained.silent[node.name] = error.message
                return
            jobs = []  # nobody has been able to log in to it yet
        if jobs:
            drained.busy[node.name] = jobs
        else:
            drained.idle.append(node)

    try:
        await gather_or_cancel(map(one, nodes))
    except BaseException:
        await undrain(client, nodes)
        raise
    return drained


async def undrain(client: ClusterClient, nodes: Sequence[Node]) -> None:
    async def one(node: Node) -> None:
        with suppress(MusterError):
            await _ask(client, node, "undrain")

    await gather_or_cancel(map(one, nodes))


async def stop_jobs(client: ClusterClient, nodes: Sequence[Node], why: str) -> None:
    """Stops every job on nodes that were drained by force, and waits for their results to leave."""
    event = {"event": "stop", "cause": "shutdown", "text": why}
    give_up = time.monotonic() + FLUSHED_WITHIN

    async def emptied(node: Node) -> bool:
        told = set()
        with suppress(MusterError):
            while claims := (await _ask(client, node, "claims"))["claims"]:
                if time.monotonic() > give_up:
                    return False
                for claim in claims:
                    job_id, attempt = key = claim["job_id"], claim["attempt"]
                    job = {"job_id": job_id, "attempt": attempt}
                    if claim["lease_until"] is not None:
                        await _ask(client, node, "release", **job)
                    elif key not in told and await _ask(client, node, "tell", **job, event=event):
                        told.add(key)
                        # Or whoever follows it would grow the pool again to restart it.
                        await JobStore(client.backend.store, job_id).ask_to_cancel()
                await asyncio.sleep(0.25)
            return True
        return False

    client.progress.waiting(f"Stopping the jobs on {plural(len(nodes), 'node')}")
    try:
        done = await gather_or_cancel(map(emptied, nodes))
    finally:
        client.progress.waiting(None)
    if late := [node.name for node, empty in zip(nodes, done, strict=True) if not empty]:
        client.progress.warn(f"The last results of {join_names(late)} may not be in the store.")
