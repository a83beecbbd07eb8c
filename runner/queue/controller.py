"""The loop: read the jobs and the nodes, decide, apply.

It holds nothing that the store and the nodes do not, so it can be killed at any point and two can
run at once. A node's claim and the store's conditional put settle every race.
"""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress

from infra.model.errors import BadInput, ClusterError, MusterError
from runner.concurrency import gather_or_cancel
from runner.jobs.queue_store import NOTES_EVERY, ControllerNotes, QueueStore
from runner.jobs.restart import give_back
from runner.queue import routing
from runner.queue.backoff import PoolBackoff
from runner.queue.job_tracker import JobTracker
from runner.queue.node_poller import NodePoller, PolledNodes
from runner.queue.scheduler import Decision, PoolLimits, WaitingJob, decide
from runner.remote.client import ClusterClient
from runner.text import plural

_POLL = 0.5
_ROUND_EVERY = 3.0
_LONGEST_BACKOFF = 60.0


class Controller:
    def __init__(self, machines: ClusterClient) -> None:
        self._machines, self._source, self._progress = machines, machines.source, machines.progress
        self._board = QueueStore(self._source)
        self._woken = asyncio.Event()
        self._jobs = JobTracker(machines, self._woken.set)
        self._survey = NodePoller(machines, self._woken.set)
        self._growing: dict[str, dict[int, asyncio.Task[None]]] = defaultdict(dict)
        self._notes = ControllerNotes()
        self._troubles = PoolBackoff(self._source.flags)
        self._has_read_notes = False

    async def run(self, until_idle: bool = False) -> None:
        """With `until_idle`, returns when no job is left and the idle nodes have been removed."""
        await asyncio.to_thread(self._source.store.prepare)
        backoff = 1.0
        try:
            while True:
                try:
                    ids = await self._board.job_ids()
                    if await self.round(ids, until_idle) and until_idle:
                        return
                    backoff = 1.0
                    await self._rest(ids)
                except QueueStuck:
                    raise
                except Exception as error:  # AWS will throttle us and fail us, and come back
                    why = str(error) or repr(error)
                    self._progress.warn(f"{why} Trying again in {backoff:g} s.")
                    await asyncio.sleep(backoff)
                    backoff = min(backoff * 2, _LONGEST_BACKOFF)
        finally:
            await self.close()

    async def close(self) -> None:
        growing = [task for tasks in self._growing.values() for task in tasks.values()]
        for task in growing:
            task.cancel()
        await asyncio.gather(
            *growing, self._jobs.close(), self._survey.close(), return_exceptions=True
        )
        with suppress(MusterError):
            await self._board.put_notes(self._notes.model_copy(update={"at": 0.0}))

    async def _rest(self, ids: set[str]) -> None:
        """Only the queue is polled often. It is one cheap call."""
        until = time.monotonic() + _ROUND_EVERY
        while time.monotonic() < until:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), _POLL)
            if (
                self._woken.is_set()
                or await self._board.job_ids() != ids
                or len(ids) > len(self._jobs)
            ):
                return

    async def round(self, ids: set[str], until_idle: bool = False) -> bool:
        """Whether there was nothing left to do."""
        self._woken.clear()
        source = self._source
        if not self._has_read_notes:
            self._troubles.notes = dict((await self._board.notes()).pools)
            self._has_read_notes = True
        queued = {
            p
            for pools in routing.queues_of(source.queues, source.pools, source.head).values()
            for p in pools
        }
        pools = [name for name, pool in source.pools.items() if name in queued or pool.idle_timeout]
        await self._jobs.refresh(ids)
        sight = await self._survey.look(pools)
        await self._mind_boots(sight)
        await self._jobs.recheck(sight.claimed)
        sizes = await source.sizes()
        # A job with a lease is being started by another controller, or was until that was killed.
        waiting = [
            job
            for job in self._jobs.waiting(list(sight.nodes.values()))
            if job.id not in sight.claimed
        ]
        drained = until_idle and not self._jobs
        budgets = [self._budget(name, sizes[name], sight, drained) for name in pools]
        decision = decide(waiting, sight.machines, budgets)
        acting = [start.job for start in decision.starts] + (
            decision.booked if decision.sizes else []
        )
        if await self._jobs.recheck(acting):
            self._woken.set()
            return False
        await self._apply(decision, sight, budgets)
        await self._publish(decision)
        if until_idle:
            self._check_not_stuck(waiting, decision)
        booting = any(
            m.free and not m.ready and source.pools[m.pool].idle_timeout for m in sight.machines
        )
        leaving = decision.removals or sight.draining
        return drained and not (leaving or booting or any(self._growing.values()))

    def _budget(self, name: str, size: int, sight: PolledNodes, drained: bool) -> PoolLimits:
        pool = self._source.pools[name]
        have = sum(node.pool == name for node in sight.nodes.values())
        timeout = pool.idle_timeout if pool.resizable else None
        return PoolLimits(
            name=name,
            slots=pool.sample.slots or 1,
            size=max([size, *self._growing[name]]) if pool.resizable else have,
            max_nodes=pool.max_nodes if pool.resizable else have,
            min_nodes=pool.min_nodes,
            idle_timeout=0 if drained and timeout else timeout,
            trouble=self._troubles.of(name),
        )

    async def _apply(
        self, decision: Decision, sight: PolledNodes, budgets: list[PoolLimits]
    ) -> None:
        for budget in budgets:
            have = sum(node.pool == budget.name for node in sight.nodes.values())
            size, growing = decision.sizes.get(budget.name, budget.size), self._growing[budget.name]
            # Nodes that somebody asked for before us are waited for too, to learn if AWS refuses.
            if size > max([have, *growing]) and not budget.trouble:
                if budget.name in decision.sizes:
                    self._progress.note(f"Growing pool '{budget.name}' to {plural(size, 'node')}.")
                growing[size] = asyncio.create_task(self._grow(budget.name, size))
        leaving = [*(sight.nodes[name] for name in decision.removals), *sight.draining]
        await gather_or_cancel(
            [
                *(
                    self._jobs.start(start, [sight.nodes[n] for n in start.nodes])
                    for start in decision.starts
                ),
                *(self._machines.call(sight.nodes[name], "keep") for name in decision.kept),
                give_back(self._machines, leaving),
            ]
        )

    async def _grow(self, pool: str, size: int) -> None:
        try:
            await self._source.acquire(pool, size, self._progress)
        except (ClusterError, BadInput) as error:
            self._progress.warn(f"{error.message} Its jobs go to the next pool, or wait.")
            self._troubles.could_not_grow(pool, error)
            with suppress(MusterError):
                await self._source.stop_asking(pool)
        finally:
            del self._growing[pool][size]
            self._woken.set()

    async def _mind_boots(self, sight: PolledNodes) -> None:
        if sight.failed or self._troubles.any_failed_boot:
            request = await self._board.retry_request()
            self._troubles.forgive_before(request)
            for pool in sight.booted - {error.node.pool for error in sight.failed}:
                self._troubles.booted(pool)
            for error in sight.failed:
                if self._troubles.failed_to_boot(error, request):
                    self._progress.warn(str(error))
        if sight.failed:
            await self._publish(None)  # first, so that being killed now does not lose the count
            await self._source.remove([error.node for error in sight.failed])

    async def _publish(self, decision: Decision | None) -> None:
        reasons = defaultdict(list)
        for job_id, why in decision.reasons.items() if decision else ():
            reasons[why].append(job_id)
        notes = ControllerNotes(
            at=self._notes.at,
            reasons=reasons if decision else self._notes.reasons,
            pools=dict(self._troubles.notes),
        )
        if notes != self._notes or time.time() - notes.at > NOTES_EVERY:
            notes = notes.model_copy(update={"at": time.time()})
            await self._board.put_notes(notes)
            self._notes = notes

    def _check_not_stuck(self, waiting: list[WaitingJob], decision: Decision) -> None:
        halted = self._troubles.halted
        if (
            waiting
            and len(decision.reasons) == len(self._jobs)
            and all(set(job.pools) <= halted for job in waiting)
        ):
            why = decision.reasons[waiting[0].id]
            raise QueueStuck(f"{plural(len(waiting), 'job')} can never start, waiting {why}")


class QueueStuck(ClusterError):
    """`until_idle` would wait for ever."""
