"""A cluster's queue: handing jobs in, and the controller that runs them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from infra.model.errors import MusterError
from runner.cluster.jobs import AsyncJobs, Jobs
from runner.concurrency import blocking, gather_or_cancel

if TYPE_CHECKING:
    from runner.domain.job import Job
    from runner.domain.records import JobRecord, Outcome
    from runner.jobs.handle import AsyncJobHandle, JobHandle
    from runner.jobs.queue_store import QueueStore

Sweep = Mapping[str, Sequence[object]]


@dataclass(frozen=True)
class QueueState:
    controller_alive: bool
    waiting: dict[str, int]
    """Why → how many jobs wait for that reason."""
    running: int


class AsyncQueueing(AsyncJobs):
    async def submit(
        self, job: Job, *, priority: int = 0, resume: str | None = None, down: bool = False
    ) -> AsyncJobHandle:
        """Queues the job, on one node unless it says otherwise. A higher priority goes first."""
        return (await self.submit_sweep(job, {}, priority=priority, resume=resume, down=down))[0]

    async def submit_sweep(
        self,
        job: Job,
        sweep: Sweep,
        *,
        priority: int = 0,
        resume: str | None = None,
        down: bool = False,
    ) -> list[AsyncJobHandle]:
        """Queues a job for every combination of values. They share a `group`."""
        from runner.queue import submit

        shared, records = await submit.plan(self._client, job, priority, sweep, down)
        handles = await submit.submit(self._client, shared, records, resume)
        if not await self.ensure_controller():
            self._progress.warn(
                "No controller is alive, and nothing starts without one: run `controller "
                f"{self.flags}`."
            )
        return handles

    async def dry_submit(
        self, job: Job, sweep: Sweep | None = None, *, priority: int = 0
    ) -> list[JobRecord]:
        """The records that `submit` would store."""
        from runner.queue import submit

        return (await submit.plan(self._client, job, priority, sweep))[1]

    async def group(self, group: str) -> list[AsyncJobHandle]:
        from runner.queue.submit import members_of

        return [self._handle(record) for record in await members_of(self._backend.store, group)]

    async def wait_group(self, group: str) -> list[Outcome]:
        # One after another: the controller does the running, and we need not poll for them all.
        return [await handle.wait() for handle in await self.group(group)]

    async def cancel_group(self, group: str) -> list[Outcome]:
        handles = await self.group(group)
        for handle in reversed(handles):  # the last first, so that none starts in another's place
            await handle.ask_to_cancel()
        return await gather_or_cancel(handle.cancel() for handle in handles)

    async def control(self, *, until_idle: bool = False) -> None:
        """Runs the controller here: for ever, or until no job and no idle node is left."""
        from runner.queue.controller import Controller

        await Controller(self._client).run(until_idle)

    async def retry_pools(self) -> None:
        """Has every controller try again the pools whose nodes kept failing to boot."""
        await self._queue_store().ask_to_retry()

    async def install_controller(self) -> str:
        """Makes the controller a service on the gateway or the head, and returns its name."""
        from runner.service.install import install

        return await install(self._client)

    async def ensure_controller(self) -> bool:
        """Whether one is alive, after installing it where the stack has a machine for it."""
        if (await self._queue_store().notes()).alive:
            return True
        if not self._backend.boots:
            return False
        from runner.service.install import has_home

        try:
            if has_home(self._backend):
                self._progress.note(
                    f"The controller now runs on {await self.install_controller()}."
                )
                return True
        except MusterError as error:
            self._progress.warn(f"Cannot install the controller: {error}")
        return False

    async def queue_state(self) -> QueueState:
        from runner.jobs.job_store import JobStore

        queue_store = self._queue_store()
        notes, ids = await queue_store.notes(), await queue_store.job_ids()
        if notes.alive:
            waiting = {
                why: count for why, jobs in notes.reasons.items() if (count := len(ids & set(jobs)))
            }
        else:
            started = await gather_or_cancel(
                JobStore(self._backend.store, job_id).attempt(0) for job_id in ids
            )
            waiting = {"for a controller": started.count(None)} if None in started else {}
        return QueueState(notes.alive, waiting, len(ids) - sum(waiting.values()))

    def _queue_store(self) -> QueueStore:
        from runner.jobs.queue_store import QueueStore

        return QueueStore(self._backend)


class Queueing(Jobs):
    def submit(
        self, job: Job, *, priority: int = 0, resume: str | None = None, down: bool = False
    ) -> JobHandle:
        """Queues the job, on one node unless it says otherwise. A higher priority goes first."""
        return self.submit_sweep(job, {}, priority=priority, resume=resume, down=down)[0]

    def submit_sweep(
        self,
        job: Job,
        sweep: Sweep,
        *,
        priority: int = 0,
        resume: str | None = None,
        down: bool = False,
    ) -> list[JobHandle]:
        """Queues a job for every combination of values. They share a `group`."""
        work = self._inner.submit_sweep(job, sweep, priority=priority, resume=resume, down=down)
        return [self._blocking(handle) for handle in self._loop.run(work)]

    def group(self, group: str) -> list[JobHandle]:
        return [self._blocking(handle) for handle in self._loop.run(self._inner.group(group))]

    dry_submit = blocking(AsyncQueueing.dry_submit)
    wait_group = blocking(AsyncQueueing.wait_group)
    cancel_group = blocking(AsyncQueueing.cancel_group)
    control = blocking(AsyncQueueing.control)
    retry_pools = blocking(AsyncQueueing.retry_pools)
    install_controller = blocking(AsyncQueueing.install_controller)
    ensure_controller = blocking(AsyncQueueing.ensure_controller)
    queue_state = blocking(AsyncQueueing.queue_state)
