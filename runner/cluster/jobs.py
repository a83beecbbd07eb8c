"""A cluster's jobs: launching one, and finding those that were launched before."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infra.model.errors import BadInput
from runner.cluster.base import AsyncBase, Base
from runner.concurrency import blocking, gather_or_cancel

# What jobs need is imported by the calls that use it, so that `exec` and `status` start sooner.
if TYPE_CHECKING:
    from runner.domain.job import Job
    from runner.domain.records import JobInfo, JobRecord
    from runner.jobs.handle import AsyncJobHandle, JobHandle
    from runner.jobs.queue_store import WaitReasons
    from runner.node.protocol import Task


class AsyncJobs(AsyncBase):
    async def launch(
        self, job: Job, *, resume: str | None = None, down: bool = False
    ) -> AsyncJobHandle:
        """Starts the job, growing its pool if need be. It runs on whether or not it is waited for.

        `resume` starts it from an earlier job's outputs. `down` gives its nodes back at its end.
        """
        from runner.jobs.launch import launch

        return await launch(self._client, job, resume, down)

    async def dry_run(self, job: Job, *, resume: str | None = None) -> list[Task]:
        """The tasks that `launch` would send, one per node."""
        from runner.jobs.launch import dry_run

        return await dry_run(self._client, job, resume)

    async def jobs(self) -> list[JobInfo]:
        """Oldest first."""
        from runner.jobs.queue_store import WaitReasons

        reasons = WaitReasons(self._backend)
        return await gather_or_cancel(
            self._handle(record, reasons).info() for record in await self._records()
        )

    async def job(self, wanted: str | None = None) -> AsyncJobHandle:
        """By id, the end of one, or name. The newest by default."""
        from runner.jobs.job_store import JOB_ID, JobStore, matching

        if (
            wanted
            and JOB_ID.fullmatch(wanted)
            and (record := await JobStore(self._backend.store, wanted).record())
        ):
            return self._handle(record)
        records = await self._records()
        if wanted is not None:
            return self._handle(matching(records, wanted, self._backend.name))
        if not records:
            raise BadInput(f"There is no job in {self._backend.name}.", "Start one with `launch`.")
        return self._handle(records[-1])

    def _handle(self, record: JobRecord, reasons: WaitReasons | None = None) -> AsyncJobHandle:
        from runner.jobs.driver import JobDriver
        from runner.jobs.handle import AsyncJobHandle

        return AsyncJobHandle(self._client, JobDriver(self._client, record), reasons)

    async def _records(self) -> list[JobRecord]:
        from runner.jobs.job_store import JobStore, all_records
        from runner.jobs.queue_store import QueueStore

        records = await all_records(self._backend.store)
        if self._backend.nodes_reach_store:
            return records
        # All hostfiles share one store.
        firsts = await gather_or_cancel(
            JobStore(self._backend.store, r.id).attempt(0) for r in records
        )
        return [
            record
            for record, first in zip(records, firsts, strict=True)
            if QueueStore(self._backend).lists(record)
            or (first and self._backend.owns(record.cluster, [m.name for m in first.nodes]))
        ]


class Jobs(Base):
    def launch(self, job: Job, *, resume: str | None = None, down: bool = False) -> JobHandle:
        """Starts the job, growing its pool if need be. It runs on whether or not it is waited for.

        `resume` starts it from an earlier job's outputs. `down` gives its nodes back at its end.
        """
        return self._blocking(self._loop.run(self._inner.launch(job, resume=resume, down=down)))

    def job(self, wanted: str | None = None) -> JobHandle:
        """By id, the end of one, or name. The newest by default."""
        return self._blocking(self._loop.run(self._inner.job(wanted)))

    def _blocking(self, handle: AsyncJobHandle) -> JobHandle:
        from runner.jobs.handle import JobHandle

        return JobHandle(handle, self._loop)

    dry_run = blocking(AsyncJobs.dry_run)
    jobs = blocking(AsyncJobs.jobs)
