"""Finding the jobs that a cluster has been given."""

from infra.model.errors import BadInput
from runner.concurrency import gather_or_cancel
from runner.domain.backend import Backend
from runner.domain.records import JobInfo, JobRecord
from runner.jobs.handle import AsyncJobHandle
from runner.jobs.job_store import JOB_ID, JobStore, all_records, matching
from runner.jobs.queue_store import QueueStore, WaitReasons
from runner.remote.client import ClusterClient


async def list_jobs(client: ClusterClient) -> list[JobInfo]:
    reasons, records = WaitReasons(client.backend), await _records(client.backend)
    return await gather_or_cancel(
        AsyncJobHandle(client, record, reasons=reasons).info() for record in records
    )


async def find_job(client: ClusterClient, wanted: str | None) -> AsyncJobHandle:
    backend = client.backend
    if (
        wanted
        and JOB_ID.fullmatch(wanted)
        and (record := await JobStore(backend.store, wanted).record())
    ):
        return AsyncJobHandle(client, record)
    records = await _records(backend)
    if wanted is not None:
        return AsyncJobHandle(client, matching(records, wanted, backend.name))
    if not records:
        raise BadInput(f"There is no job in {backend.name}.", "Start one with `launch`.")
    return AsyncJobHandle(client, records[-1])


async def _records(backend: Backend) -> list[JobRecord]:
    records = await all_records(backend.store)
    if not backend.shares_store:
        return records
    firsts = await gather_or_cancel(JobStore(backend.store, r.id).attempt(0) for r in records)
    return [
        record
        for record, first in zip(records, firsts, strict=True)
        if QueueStore(backend).lists(record)
        or (first and backend.owns(record.cluster, [node.name for node in first.nodes]))
    ]
