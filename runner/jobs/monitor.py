"""Follows one attempt on all its nodes, over SSH or else through the store, until it has ended."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from infra.model.errors import ClusterError, MusterError
from runner.concurrency import gather_or_cancel
from runner.domain.job import Job
from runner.domain.node import Node
from runner.domain.records import Attempt, JobRecord, Verdict
from runner.domain.store import StoreError
from runner.jobs import outputs
from runner.jobs.job_store import JobStore
from runner.jobs.logs import Cursor, decode
from runner.jobs.supervisors import tell
from runner.jobs.verdict import judge
from runner.node import logformat
from runner.node.protocol import Cause, FailureReport, NodeStatus, failure
from runner.node.supervisor.coordination import pace
from runner.output import Output
from runner.remote.client import ClusterClient
from runner.text import join_names

_STORE_SILENCE = 120.0
"""Beyond `lost_after`. A live node rewrites its status in the store every 30 s."""
_START_PATIENCE = 120.0


@dataclass
class NodeProgress:
    rank: int
    name: str
    pace: float
    """How long the node may hold a request for news."""
    node: Node | None = None
    status: NodeStatus | None = None
    settled: bool = False
    silent_since: float | None = None
    failing: bool = False
    never_started: bool = False
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def out_of_touch(self) -> bool:
        overdue = time.monotonic() - (self.silent_since or float("inf")) > 2.5 * self.pace
        return not self.settled and (self.node is None or self.failing or overdue)


def presumed_dead(
    trail: NodeProgress,
    trails: Sequence[NodeProgress],
    quiet_for: float,
    queued: bool,
    lost_after: float | None,
) -> tuple[Cause, str] | None:
    """Our own silence proves nothing, since it may be this machine that is cut off.

    `quiet_for` is the age of its status in the store. `lost_after` is None where nodes write none.
    """
    for other in trails:
        for found in other.status["failures"] if other.status and other is not trail else ():
            if found["node"] == trail.name and found["cause"] == "node_lost":
                return "node_lost", found["excerpt"]
    if queued and trail.never_started and not any(each.status for each in trails):
        return None  # a controller was killed as it started this, and the next will finish
    if trail.never_started and quiet_for > _START_PATIENCE:
        return "node_lost", f"The job never started on {trail.name}, or its files are gone."
    if lost_after is not None and quiet_for > lost_after + _STORE_SILENCE:
        text = f"{trail.name} has not been heard from, and has stopped writing to the store."
        return "node_lost", text
    return None


_LEAST_PATIENCE = 120.0


class ContactLost(ClusterError):
    """We cannot tell what became of the job. It has not been stopped."""


async def nodes_of(machines: ClusterClient, record: JobRecord, attempt: Attempt) -> dict[str, Node]:
    """Those of the attempt's nodes that this cluster still has."""
    if record.cluster != machines.source.identity:
        return {}
    names = {member.name for member in attempt.nodes}
    return {node.name: node for node in await machines.source.nodes() if node.name in names}


class AttemptMonitor:
    def __init__(
        self,
        machines: ClusterClient,
        record: JobRecord,
        attempt: Attempt,
        output: Output | None = None,
        cursor: Cursor | None = None,
    ) -> None:
        self._machines, self._source = machines, machines.source
        self._record, self._attempt = record, attempt
        self._ledger = JobStore(self._source.store, record.id)
        self._who = {"job_id": record.id, "attempt": attempt.number}
        self._lost_after = Job(**record.job).lost_after
        self._output = output
        self._cursor = cursor if output and cursor is not None else {}
        self._carries = not self._source.nodes_reach_store
        self._trails = [
            NodeProgress(rank, member.name, pace(len(attempt.nodes)))
            for rank, member in enumerate(attempt.nodes)
        ]
        self._lost: dict[int, FailureReport] = {}
        self._silent: list[str] = []

    async def until_ended(self) -> Verdict:
        await self._locate()
        followers = [
            asyncio.create_task(self._follow(trail, keep_on=True)) for trail in self._trails
        ]
        minder = asyncio.create_task(self._keep_minding(followers))
        try:
            while not all(trail.settled for trail in self._trails):
                running = [task for task in (minder, *followers) if not task.done()]
                for task in (await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED))[0]:
                    if not task.cancelled():
                        task.result()
        finally:
            for task in (minder, *followers):
                task.cancel()
            await asyncio.wait([minder, *followers])
        return await self._verdict()

    async def look(self) -> Verdict | None:
        """Catches up with the present. None if the attempt has not ended."""
        await self._locate()
        await gather_or_cancel(self._follow(trail, keep_on=False) for trail in self._trails)
        await self._mind()
        if all(trail.settled for trail in self._trails):
            return await self._verdict()
        if self._output:
            await asyncio.to_thread(self._output.flush, True)
        return None

    async def _verdict(self) -> Verdict:
        if self._output:
            await asyncio.to_thread(self._output.flush, True)
        return judge([trail.status for trail in self._trails], self._lost)

    async def _locate(self) -> None:
        with suppress(ClusterError):  # the store may still answer
            nodes = await nodes_of(self._machines, self._record, self._attempt)
            for trail in self._trails:
                trail.node = trail.node or nodes.get(trail.name)
        if self._carries and not self._output:
            for trail in self._trails:
                key = (self._attempt.number, trail.rank)
                self._cursor.setdefault(key, outputs.copied_log_size(self._ledger, *key))

    def _offset(self, trail: NodeProgress) -> int | None:
        wanted = self._output or self._carries
        return self._cursor.get((self._attempt.number, trail.rank), 0) if wanted else None

    async def _follow(self, trail: NodeProgress, keep_on: bool) -> None:
        stamp, collected = -1, time.monotonic() if keep_on else 0.0
        while not trail.settled:
            offset = self._offset(trail)
            trail.silent_since = trail.silent_since or time.monotonic()
            try:
                if trail.node is None:
                    raise ClusterError(f"{trail.name} is not in the cluster")
                async with asyncio.timeout(None if keep_on else 5 * trail.pace):
                    agent = await self._machines.agent(trail.node)
                    news, data = await agent.fetch(
                        "follow", **self._who, offset=offset, known=stamp, wait=trail.pace * keep_on
                    )
                trail.never_started = not news["stamp"]
                if trail.never_started:
                    raise ClusterError(f"{trail.name} does not know the job")
                stamp, trail.status = news["stamp"], news["status"] or trail.status
                trail.silent_since, trail.failing = None, False
                moved = await self._take(trail, offset, data, copy=self._carries)
                final = trail.status if self._is_whole(trail) else None
                if self._carries and (final or time.monotonic() - collected > trail.pace):
                    await outputs.collect(
                        agent, self._ledger, self._attempt.number, trail.rank, final
                    )
                    collected = time.monotonic()
                trail.settled = trail.settled or final is not None
                if not keep_on and len(data) < logformat.PAGE:
                    return
                if data and not moved:
                    await asyncio.sleep(0.1)  # a frame is half written
            except (MusterError, TimeoutError) as error:
                if isinstance(error, StoreError):
                    raise
                trail.failing, stamp = True, -1
                if not keep_on:
                    return
                await asyncio.sleep(1)

    def _is_whole(self, trail: NodeProgress) -> bool:
        status, offset = trail.status, self._offset(trail)
        return bool(
            status
            and status["phase"] == "done"
            and (offset is None or offset >= status["log_size"])
        )

    async def _take(
        self, trail: NodeProgress, offset: int | None, data: bytes, copy: bool = False
    ) -> bool:
        """Shows what is new in `data`. The node and the store may both offer the same bytes."""
        async with trail.lock:
            if offset is None or not data:
                return False
            key = (self._attempt.number, trail.rank)
            at = self._cursor.get(key, 0)
            data = data[at - offset :]
            frames, size = decode(data)
            if copy:
                outputs.copy_log(self._ledger, *key, at, data[:size])
            self._cursor[key] = at + size
            if self._output and frames:
                await asyncio.shield(asyncio.to_thread(self._output.write, trail.name, frames))
            return bool(size)

    async def _keep_minding(self, followers: list[asyncio.Task[None]]) -> None:
        told_to_cancel = False
        for round in range(1 << 62):
            await asyncio.sleep(1 if round else 0.3)
            with suppress(StoreError):
                await self._mind()
            for trail, follower in zip(self._trails, followers, strict=True):
                if trail.settled:
                    follower.cancel()
            if self._output:
                await asyncio.to_thread(self._output.flush, False)
            # Nodes that reach the store see a cancellation there by themselves.
            if self._carries and not told_to_cancel and await self._ledger.is_cancelled():
                told_to_cancel = (
                    await self._tell({"event": "stop", "cause": "cancelled", "text": ""}) > 0
                )
            if round % 30 == 29 and any(trail.node is None for trail in self._trails):
                await self._locate()
            self._mention_silence()

    async def _mind(self) -> None:
        """Reads the nodes that SSH does not reach from the store, and gives up on the dead."""
        silent = [trail for trail in self._trails if trail.out_of_touch]
        if not silent:
            return
        gone: dict[str, tuple[Cause, str]] = {}
        if self._record.cluster == self._source.identity:
            with suppress(ClusterError):
                gone = await self._source.gone(
                    [trail.name for trail in silent], self._record.cluster
                )
        written = await self._ledger.status_times(self._attempt.number)
        await gather_or_cancel(
            map(self._read_store, silent)
        )  # last, so that nothing it sent is missed
        queued, patience = bool(self._record.queue), None if self._carries else self._lost_after
        for trail in silent:
            quiet_for = time.time() - written.get(trail.rank, self._attempt.started)
            reason = gone.get(trail.name) or presumed_dead(
                trail, self._trails, quiet_for, queued, patience
            )
            if trail.out_of_touch and reason:
                self._lost[trail.rank], trail.settled = failure(trail.name, *reason), True
                await self._tell(
                    {
                        "event": "lost",
                        "node_rank": trail.rank,
                        "cause": reason[0],
                        "text": reason[1],
                    }
                )

    async def _read_store(self, trail: NodeProgress) -> None:
        status = await self._ledger.status(self._attempt.number, trail.rank)
        while (offset := self._offset(trail)) is not None:
            if not await self._take(
                trail, offset, await self._ledger.log(self._attempt.number, trail.rank, offset)
            ):
                break
        if status and trail.out_of_touch:
            trail.status = status
            trail.settled = status["phase"] == "done"

    def _mention_silence(self) -> None:
        silent = [t for t in self._trails if t.node and t.out_of_touch and not t.never_started]
        names = [trail.name for trail in silent]
        if set(names) - set(self._silent):
            self._machines.progress.warn(
                f"No SSH contact with {join_names(names)}. Still trying; the job is not affected by "
                "that."
            )
        self._silent = names
        waiting = [trail for trail in self._trails if not trail.settled]
        patience = max(2 * self._lost_after, _LEAST_PATIENCE)
        if (
            self._carries
            and waiting
            and all(
                trail.out_of_touch
                and time.monotonic() - (trail.silent_since or time.monotonic()) > patience
                for trail in waiting
            )
        ):
            raise ContactLost(
                f"No contact with {join_names([trail.name for trail in waiting])} for {patience:g} s. "
                f"Job {self._record.id} may still be running.",
                f"`wait {self._record.id} {self._source.flags}` picks it up again.",
            )

    async def _tell(self, event: dict[str, object]) -> int:
        nodes = [t.node for t in self._trails if t.node and not t.settled and not t.out_of_touch]
        return await tell(self._machines, nodes, self._record.id, self._attempt.number, event)
