"""Putting jobs in the queue. It needs the store, and no node."""

import asyncio
import json
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from infra.model.errors import BadInput, MusterError
from runner.concurrency import gather_or_cancel
from runner.domain.job import Job
from runner.domain.records import JobRecord
from runner.domain.store import Store
from runner.jobs import checks, outputs
from runner.jobs.driver import JobDriver
from runner.jobs.handle import AsyncJobHandle
from runner.jobs.job_store import JOB_ID, JobStore, new_id
from runner.jobs.queue_store import QueueStore
from runner.jobs.submission import Submission, prepare
from runner.queue import routing
from runner.remote import sync
from runner.remote.client import ClusterClient

GROUP_ID = re.compile(f"group-{JOB_ID.pattern}")


async def plan(
    machines: ClusterClient,
    job: Job,
    priority: int,
    sweep: Mapping[str, Sequence[object]] | None,
    down: bool = False,
) -> tuple[Submission, list[JobRecord]]:
    """The code and secrets that the jobs share, and a record for each."""
    source = machines.source
    job = job.over(source.job_defaults)
    queues = routing.queues_of(source.queues, source.pools, source.head)
    queue = routing.queue_for(job, queues)
    routing.check_fits(
        job, queue, [source.pools[name] for name in queues[queue]], await source.nodes()
    )
    jobs = routing.sweep(job, sweep) if sweep else [job]
    shared = await asyncio.to_thread(prepare, jobs[0], source.identity, job.nodes or 1)
    group, now, records = f"group-{new_id()}" if sweep else None, time.time(), []
    for place, each in enumerate(jobs):
        job_id = new_id()
        own = {
            "id": job_id,
            "name": each.name,
            "job": each.given(),
            "command": checks.command_of(each),
        }
        queued = {
            "queue": queue,
            "priority": priority,
            "group": group,
            "marker": QueueStore(source).marker(job_id),
        }
        records.append(
            shared.record.model_copy(
                update={**own, **queued, "down": down, "created": now + place * 1e-5}
            )
        )
    return shared, records


async def submit(
    machines: ClusterClient, shared: Submission, records: Sequence[JobRecord], resume: str | None
) -> list[AsyncJobHandle]:
    """All of them, or if it is interrupted, none."""
    source = machines.source
    earlier = await outputs.find_earlier(source.store, resume) if resume else None
    inherited = await asyncio.to_thread(outputs.outputs_to_resume, earlier) if earlier else {}
    records = [
        record.model_copy(update={"resumed_from": earlier and earlier.id}) for record in records
    ]
    ledgers = [JobStore(source.store, record.id) for record in records]
    handles = [AsyncJobHandle(machines, JobDriver(machines, record)) for record in records]

    def stage(ledger: JobStore) -> None:
        if ledger is not ledgers[0]:
            source.store.copy(ledger.keys.code, source.store, ledgers[0].keys.code)
        if shared.secrets:
            source.vault.keep(ledger.id, shared.secrets)
        if earlier:
            outputs.inherit(ledger, earlier, inherited)

    async def enqueue(ledger: JobStore, record: JobRecord) -> None:
        # The marker first: a record without one would wait for ever, unseen.
        await asyncio.to_thread(source.store.put, QueueStore(source).marker(record.id), b"")
        await ledger.add_record(record)

    async def withdraw(ledger: JobStore, handle: AsyncJobHandle) -> None:
        if await ledger.record():
            await handle.cancel()
            return
        await QueueStore(source).drop(ledger.id)
        await asyncio.to_thread(source.store.delete_all, ledger.keys.root)
        if shared.secrets:
            await asyncio.to_thread(source.vault.forget, ledger.id)

    await asyncio.to_thread(source.store.prepare)
    try:
        await asyncio.to_thread(_store_code, shared, ledgers[0])
        await gather_or_cancel(asyncio.to_thread(stage, ledger) for ledger in ledgers)
        if group := records[0].group:
            members = json.dumps({"version": 1, "jobs": [record.id for record in records]})
            await asyncio.to_thread(source.store.put, f"groups/{group}.json", members.encode())
        await gather_or_cancel(map(enqueue, ledgers, records))
    except BaseException:
        with suppress(MusterError):
            await gather_or_cancel(map(withdraw, ledgers, handles))
        raise
    return handles


def _store_code(shared: Submission, ledger: JobStore) -> None:
    assert shared.snapshot
    with tempfile.TemporaryFile() as file:
        sync.pack(shared.snapshot, [shared.snapshot.id, *shared.snapshot.sources], file)
        size = file.tell()
        file.seek(0)
        ledger.store.upload(ledger.keys.code, file, size)


async def members_of(store: Store, group: str) -> list[JobRecord]:
    data = (
        await asyncio.to_thread(store.get, f"groups/{group}.json")
        if GROUP_ID.fullmatch(group)
        else None
    )
    if data is None:
        raise BadInput(
            f"There is no group '{group}' in {store.url}.", "`jobs --json` shows each job's group."
        )
    records = await gather_or_cancel(
        JobStore(store, job_id).record() for job_id in json.loads(data)["jobs"]
    )
    return [record for record in records if record]
