"""Starting one attempt: get and claim the nodes, send the code, and start the supervisors."""

import asyncio
import os
import tempfile
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from infra.model.errors import ClusterError, MusterError
from runner.concurrency import gather_or_cancel
from runner.domain.job import Job
from runner.domain.node import Node
from runner.domain.outcome import Verdict
from runner.domain.records import Attempt, AttemptNode, JobRecord
from runner.domain.store import NotStored
from runner.jobs import collector, outputs
from runner.jobs.claims import Claims
from runner.jobs.job_store import JobStore
from runner.jobs.machines import machines_of
from runner.jobs.sharing import DiskPlan, find_disks, folder_specs
from runner.jobs.submission import Submission
from runner.jobs.supervisors import start_supervisors
from runner.jobs.tasks import tasks_for
from runner.launchers.base import Share
from runner.node.protocol import Task
from runner.remote import sync
from runner.remote.agent import NodeError
from runner.remote.client import ClusterClient
from runner.remote.drain import NEW_NODES, release_nodes


async def tasks_on(
    client: ClusterClient,
    record: JobRecord,
    attempt: int,
    shares: Sequence[Share],
    disks: DiskPlan,
    elapsed: float = 0,
) -> list[Task]:
    backend = client.backend
    aws = [await backend.aws_settings(share.node) for share in shares]
    store = backend.store.url if backend.nodes_reach_store else None
    folders = folder_specs(record, backend, [share.node for share in shares], disks)
    return tasks_for(record, attempt, shares, store, aws, folders, elapsed)


async def start_attempt(
    client: ClusterClient,
    submission: Submission,
    candidates: Sequence[Node],
    counts: Mapping[str, int],
    earlier: Sequence[Attempt] = (),
    previous: Verdict | None = None,
) -> Attempt | None:
    """None if somebody else won this attempt first. If it raises, nothing has started."""
    record, number = submission.record, len(earlier)
    job_store = JobStore(client.backend.store, record.id)
    claims = Claims(client, Job(**record.job), record.id, number)
    renewing = asyncio.create_task(claims.keep_renewing())
    won = False
    try:
        shares = await claims.take(candidates, counts)
        elapsed = await job_store.age(0) if earlier else 0
        nodes = [share.node for share in shares]
        disks = await find_disks(client, record, number, nodes)
        tasks = await tasks_on(client, record, number, shares, disks, elapsed)
        if number:
            await asyncio.to_thread(outputs.begin_attempt, job_store, number)
        pairs = list(zip(shares, tasks, strict=True))
        ports = await gather_or_cancel(
            claims.ports(share, task["launch"]["ports"]) for share, task in pairs
        )
        await gather_or_cancel(
            [
                _send_code(client, job_store, submission, shares[0].node),
                *(_connect_to_store(client, job_store, share.node, task) for share, task in pairs),
            ]
        )
        machines = await machines_of(client, nodes)
        attempt = Attempt(
            number=number,
            started=time.time(),
            nodes=[_attempt_node(share, machines.get(share.node.name)) for share in shares],
            ports={name: port for each in ports for name, port in each.items()},
            sharing=disks.sharing,
            neighbours=disks.neighbours,
            previous=previous,
            token=os.urandom(8).hex(),
            origin=client.backend.origin,
        )
        starting = asyncio.create_task(_create_and_start(client, submission, attempt, nodes, tasks))
        try:
            won = await asyncio.shield(starting)
        except asyncio.CancelledError:
            # Half a start would leave ranks waiting for their peers, so it is finished first.
            await asyncio.wait([starting])
            raise
    finally:
        renewing.cancel()
        if not won:
            await _release_unused(claims, job_store, number)
    return attempt if won else None


async def finish_starting(
    client: ClusterClient, submission: Submission, attempts: Sequence[Attempt]
) -> None:
    """Does what is left if the last attempt's winner was killed while starting its nodes."""
    attempt, live = attempts[-1], {node.name: node for node in await client.backend.nodes()}
    if all(member.name in live for member in attempt.nodes):
        nodes = await client.ready([live[member.name] for member in attempt.nodes])
        shares = [
            Share(node, m.processes, m.slots) for node, m in zip(nodes, attempt.nodes, strict=True)
        ]
        job_store = JobStore(client.backend.store, submission.record.id)
        elapsed = await job_store.age(0) if attempt.number else 0
        disks = DiskPlan(attempt.sharing, attempt.neighbours)
        tasks = await tasks_on(client, submission.record, attempt.number, shares, disks, elapsed)
        await start_supervisors(client, submission, attempt, nodes, tasks)


async def _release_unused(claims: Claims, job_store: JobStore, number: int) -> None:
    """A rival for this attempt shares our leases, so the nodes that it won with stay claimed."""
    rival = None
    with suppress(MusterError):
        rival = await job_store.attempt(number)
    await claims.release(keeping=[member.name for member in rival.nodes] if rival else [])


def _attempt_node(share: Share, machine: str | None) -> AttemptNode:
    """The node's own fields, with the slots that are the job's in place of all that it has."""
    own = {"slots": share.slots, "processes": share.processes, "machine": machine}
    return AttemptNode(**vars(share.node) | own)


async def _send_code(
    client: ClusterClient, job_store: JobStore, submission: Submission, chief: Node
) -> None:
    agent, code_hash = await client.agent(chief), submission.record.code_hash
    if submission.snapshot:
        await sync.send_snapshot(agent, submission.snapshot, client.progress)
    elif await agent.missing_blobs(code_hash) != []:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "code")
            try:
                await asyncio.to_thread(job_store.store.download, job_store.keys.code, path, 0)
            except NotStored:
                raise ClusterError("The job's code never reached the store.") from None
            with path.open("rb") as file:
                await sync.send_archive(agent, file, client.progress)


async def _connect_to_store(
    client: ClusterClient, job_store: JobStore, node: Node, task: Task
) -> None:
    """Finds out now, and not in three days, whether the node's results can be kept."""
    if (url := task["store"]) is None:
        if task["node_rank"] == 0 or task["folder"]["sharing"] == "none":
            await collector.seed(client, job_store, node, task["attempt"], task["folder"])
        return
    region = task["aws"]["store_region"] if task["aws"] else ""
    try:
        await client.call(node, lambda agent: agent.check_store(url, region, job_store.id))
    except NodeError as error:
        raise ClusterError(
            f"{node.name} cannot write to the store {url}: {error.reason}",
            "The node's role needs s3:PutObject, GetObject, DeleteObject and ListBucket there, and "
            "a route to S3."
            if task["aws"]
            else "Check the folder's permissions and free space.",
        ) from None


async def _create_and_start(
    client: ClusterClient,
    submission: Submission,
    attempt: Attempt,
    nodes: Sequence[Node],
    tasks: Sequence[Task],
) -> bool:
    job_store = JobStore(client.backend.store, submission.record.id)
    if not await job_store.create_attempt(attempt):
        return False
    if not submission.record.queue and attempt.number == 0:
        await job_store.add_record(submission.record)  # second, so that it never lacks its attempt
    await start_supervisors(client, submission, attempt, nodes, tasks)
    return True


async def start_on_enough(
    client: ClusterClient,
    submission: Submission,
    counts: Mapping[str, int],
    earlier: Sequence[Attempt] = (),
    previous: Verdict | None = None,
    without: Collection[str] = (),
) -> Attempt | None:
    """Grows pools that are too small. If the job then cannot start, the new nodes go back."""
    backend, added = client.backend, []
    try:
        live = [node for node in await backend.nodes() if node.name not in without]
        for pool, count in counts.items():
            if sum(node.pool == pool for node in live) < count:
                added += await backend.acquire(pool, count, client.progress, without)
                live = [node for node in await backend.nodes() if node.name not in without]
        return await start_attempt(client, submission, live, counts, earlier, previous)
    except BaseException:
        with suppress(MusterError):
            await release_nodes(client, added, NEW_NODES)
        raise
