"""A job's stored outputs: fetching them, and handing them on to a job that resumes it."""

import asyncio
from pathlib import Path

from infra.model.errors import BadInput
from runner.backends.store_only import open_store
from runner.domain.store import Store, StoreError
from runner.jobs.ledger import JOB_ID, Ledger, all_records, matching
from runner.node import manifests


def _load(ledger: Ledger) -> list[manifests.Manifest]:
    try:
        return manifests.load(ledger.store, ledger.keys)
    except ValueError as error:
        raise StoreError(f"Cannot read the outputs of job {ledger.id}: {error}.") from None


def fetch(ledger: Ledger, folder: Path) -> list[Path]:
    """A file that was still being written comes as `NAME.partial`, beside its last whole form."""
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is a file.", "Name a folder to fetch into.")
    for tries_left in (2, 1, 0):
        loaded = _load(ledger)
        files = manifests.merge(loaded)
        latest = max((each["attempt"] for each in loaded), default=0)
        for each in loaded:
            if each["attempt"] == latest:
                files.update({f"{name}.partial": file for name, file in each["partial"].items()})
        try:
            manifests.write_out(ledger.store, ledger.keys, files, folder)
            break
        except (StoreError, FileNotFoundError):
            if not tries_left:  # a running job may have replaced a file while we read
                raise
        except ValueError as error:
            raise StoreError(f"Cannot fetch job {ledger.id}: {error}.") from None
    return [folder / name for name in sorted(files)]


async def find_earlier(store: Store, wanted: str) -> Ledger:
    """A job in this store or, by its whole id, in a neighbouring stack's or at `STORE/jobs/ID`."""
    url, found, job_id = wanted.rstrip("/").rpartition("/jobs/")
    if found:
        store, wanted = await asyncio.to_thread(open_store, url), job_id
    if JOB_ID.fullmatch(wanted):
        if await Ledger(store, wanted).record():
            return Ledger(store, wanted)
        for neighbour in await asyncio.to_thread(store.neighbours):
            if await Ledger(neighbour, wanted).record():
                return Ledger(neighbour, wanted)
    return Ledger(store, matching(await all_records(store), wanted, store.url).id)


def outputs_to_resume(earlier: Ledger) -> dict[str, manifests.File]:
    if files := manifests.merge(_load(earlier)):
        return files
    raise BadInput(
        f"Job {earlier.id} stored no outputs to resume from.",
        "A job keeps what it writes in $MUSTER_OUTPUT_DIR.",
    )


def inherit(ledger: Ledger, earlier: Ledger, files: dict[str, manifests.File]) -> None:
    """Copies within the store, so that removing the earlier job takes nothing from this one."""

    def copy(name: str) -> None:
        ledger.store.copy(ledger.keys.objects + name, earlier.store, earlier.keys.objects + name)

    manifests.in_parallel(copy, {file["object"] for file in files.values() if file["object"]})
    ledger.store.put(ledger.keys.manifest(-1, 0), manifests.inheritance(files))
