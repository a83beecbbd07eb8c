"""A job's outputs: fetching them, handing them on, and collecting them from `--hosts`."""

import asyncio
import io
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from infra.model.errors import BadInput
from runner.domain.store import NotStored, Store, StoreError
from runner.jobs.job_store import JOB_ID, JobStore, all_records, matching
from runner.node import disk
from runner.node.logformat import PAGE
from runner.node.outputs import manifests
from runner.node.outputs.mirror import objects_of
from runner.node.protocol import NodeStatus
from runner.remote import sync
from runner.remote.agent import AgentClient, NodeError
from runner.retry import retry
from runner.store.folder import FolderStore
from runner.store.open import open_store


def _load(job_store: JobStore) -> list[manifests.Manifest]:
    try:
        return manifests.load(job_store.store, job_store.keys)
    except ValueError as error:
        raise StoreError(f"Cannot read the outputs of job {job_store.id}: {error}.") from None


def fetch(job_store: JobStore, folder: Path) -> list[Path]:
    """A file that was still being written comes as `NAME.partial`, beside its last whole form."""
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is a file.", "Name a folder to fetch into.")

    def write_out() -> list[Path]:
        loaded = _load(job_store)
        files = manifests.merge(loaded)
        latest = max((each["attempt"] for each in loaded), default=0)
        for each in loaded:
            if each["attempt"] == latest:
                files.update({f"{name}.partial": file for name, file in each["partial"].items()})
        try:
            manifests.write_out(job_store.store, job_store.keys, files, folder)
        except ValueError as error:
            raise StoreError(f"Cannot fetch job {job_store.id}: {error}.") from None
        return [folder / name for name in sorted(files)]

    # A running job may replace a file while we read.
    return retry(write_out, (0, 0), lambda error: isinstance(error, NotStored))


async def find_earlier(store: Store, wanted: str) -> JobStore:
    """A job in this store or, by its whole id, in a neighbouring stack's or at `STORE/jobs/ID`."""
    url, found, job_id = wanted.rstrip("/").rpartition("/jobs/")
    if found:
        (store, _), wanted = await asyncio.to_thread(open_store, url), job_id
    if JOB_ID.fullmatch(wanted):
        if await JobStore(store, wanted).record():
            return JobStore(store, wanted)
        for neighbour in await asyncio.to_thread(store.neighbours):
            if await JobStore(neighbour, wanted).record():
                return JobStore(neighbour, wanted)
    return JobStore(store, matching(await all_records(store), wanted, store.url).id)


def outputs_to_resume(earlier: JobStore) -> dict[str, manifests.File]:
    if files := manifests.merge(_load(earlier)):
        return files
    raise BadInput(
        f"Job {earlier.id} stored no outputs to resume from.",
        "A job keeps what it writes in $MUSTER_OUTPUT_DIR.",
    )


def inherit(job_store: JobStore, earlier: JobStore, files: dict[str, manifests.File]) -> None:
    """Copies within the store, so that removing the earlier job takes nothing from this one."""

    def copy(name: str) -> None:
        job_store.store.copy(
            job_store.keys.objects + name, earlier.store, earlier.keys.objects + name
        )

    manifests.in_parallel(copy, {file["object"] for file in files.values() if file["object"]})
    job_store.store.put(job_store.keys.manifest(-1, 0), manifests.inheritance(files))


def _folder(job_store: JobStore) -> FolderStore:
    assert isinstance(job_store.store, FolderStore)
    return job_store.store


def copied_log_size(job_store: JobStore, attempt: int, node_rank: int) -> int:
    return sum(
        entry.size for entry in job_store.store.list(f"{job_store.keys.logs}{attempt}/{node_rank}/")
    )


def copy_log(job_store: JobStore, attempt: int, node_rank: int, offset: int, data: bytes) -> None:
    """In place, since every follower writes the same bytes at the same offsets."""
    while data:
        path = _folder(job_store).path(job_store.keys.log_page(attempt, node_rank, offset // PAGE))
        path.parent.mkdir(parents=True, exist_ok=True)
        page = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            written = os.pwrite(page, data[: PAGE - offset % PAGE], offset % PAGE)
        finally:
            os.close(page)
        offset, data = offset + written, data[written:]


async def collect(
    agent: AgentClient, job_store: JobStore, attempt: int, node_rank: int, final: NodeStatus | None
) -> None:
    """Copies the node's outputs. With its `final` status, also frees the node of them."""
    async with _alone(job_store, node_rank):
        if await job_store.status(attempt, node_rank):
            return
        try:
            await _copy_outputs(agent, job_store, attempt, node_rank)
        except NodeError as error:
            if final or not error.missing:  # else a newer manifest has just replaced that one
                raise
        if final:
            await job_store.put_status(attempt, node_rank, final)
            await agent.forget_results(job_store.id)


async def _copy_outputs(
    agent: AgentClient, job_store: JobStore, attempt: int, node_rank: int
) -> None:
    store, keys = _folder(job_store), job_store.keys

    async def copy(key: str) -> None:
        if not store.path(key).exists():
            with disk.aside(store.path(key)) as temporary, temporary.open("wb") as file:
                await sync.receive_file(agent, f"results/{key}", file)

    manifest_key, text = keys.manifest(attempt, node_rank), io.BytesIO()
    for key in (keys.code, manifest_key):
        try:
            await (
                copy(key) if key == keys.code else sync.receive_file(agent, f"results/{key}", text)
            )
        except NodeError as error:
            if not error.missing:
                raise
    before = store.get(manifest_key)
    if text.getvalue() and text.getvalue() != before:
        objects = objects_of(json.loads(text.getvalue()))
        for name in objects:
            await copy(keys.objects + name)
        store.put(manifest_key, text.getvalue())
        for name in objects_of(json.loads(before)) - objects if before else ():
            store.delete(keys.objects + name)


async def seed(agent: AgentClient, job_store: JobStore) -> None:
    """Gives the node what earlier attempts left, so that it can restore it."""
    store, keys = _folder(job_store), job_store.keys
    files = manifests.merge(manifests.load(store, keys))
    if files:
        for name in {file["object"] for file in files.values() if file["object"]}:
            with store.path(keys.objects + name).open("rb") as file:
                await sync.send_file(agent, file, f"results/{keys.objects}{name}")
        await agent.write(
            f"results/{keys.manifest(-1, 0)}", 0, payload=manifests.inheritance(files)
        )


@asynccontextmanager
async def _alone(job_store: JobStore, node_rank: int) -> AsyncIterator[None]:
    path = _folder(job_store).path(f"{job_store.keys.root}collecting-{node_rank}.lock")
    while (lock := disk.try_lock(path)) is None:
        await asyncio.sleep(0.1)
    try:
        yield
    finally:
        os.close(lock)
