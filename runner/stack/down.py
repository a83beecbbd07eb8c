"""`down`: stop at jobs, destroy, and then ask AWS whether that is all."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from infra.model.errors import BadInput, ClusterError, MusterError
from runner.backends.open import open_stack
from runner.domain.backend import Backend
from runner.domain.status import on_aws
from runner.domain.store import Store
from runner.node.outputs.uploader import STATUS_EVERY
from runner.node.paths import JobKeys
from runner.progress import Progress
from runner.pulumi_cli import operations
from runner.pulumi_cli.config import values_in
from runner.pulumi_cli.operations import StackState
from runner.pulumi_cli.project import PulumiProject, StackIsLocked
from runner.remote.client import ClusterClient
from runner.remote.drain import drain, stop_jobs, undrain
from runner.text import join_names

if TYPE_CHECKING:
    from runner.backends.aws.cleanup import AwsCleanup
    from runner.backends.aws.inventory import Resource

_TRIES = 3


@dataclass
class Teardown:
    stack: str
    store: str | None = None
    """Where the results still are."""
    stopped_jobs: list[str] = field(default_factory=list)
    swept: "list[Resource]" = field(default_factory=list)
    """What Pulumi had no record of, or could not delete."""
    left: "list[Resource]" = field(default_factory=list)


class LeftBehind(ClusterError):
    def __init__(self, teardown: Teardown, reasons: list[str]) -> None:
        super().__init__(
            "\n".join([f"Stack '{teardown.stack}' still has these in AWS:", *reasons]),
            f"Remove what is in their way, and run `down --stack {teardown.stack}` again.",
        )
        self.teardown = teardown


async def tear_down(
    project: PulumiProject, stack: str, force: bool, progress: Progress
) -> Teardown:
    state, result = await asyncio.to_thread(StackState.read, project, stack), Teardown(stack)
    if state.protected:
        raise BadInput(
            f"Stack '{stack}' has protected resources: {join_names(state.protected)}.",
            f"Run `pulumi state unprotect --all --stack {stack}` if they are to go.",
        )
    remains = await _remains(project, stack, state, progress)
    backend = await asyncio.to_thread(open_stack, stack, project.root) if state.cluster else None
    failure = None
    async with _without_jobs(backend, force, progress, result):
        pulumi = _Pulumi(project, stack, force, progress)
        # What Pulumi does not know of would keep its deletions waiting for many minutes.
        in_doubt = state.interrupted
        with suppress(MusterError):  # a refused look is no reason to keep machines
            in_doubt = in_doubt or bool(remains and await remains.unrecorded(state))
        for _ in range(_TRIES):
            try:
                if in_doubt:
                    await pulumi.clear_up(remains)
                if remains and remains.is_stuck:
                    break
                await pulumi.run("destroy")
                failure = None
                break
            except StackIsLocked:
                raise
            except ClusterError as error:
                progress.note(error.message)
                failure, in_doubt = error, True
        if remains:
            await remains.finish()
            result.swept, result.left = remains.swept, list(remains.left)
            if remains.left:
                lines = [f"  {resource}: {why}" for resource, why in remains.left.items()]
                raise LeftBehind(result, lines)
        if failure:
            raise ClusterError(failure.message, f"Run `down --stack {stack}` again.")
    if backend and not remains:
        for job_id in backend.store.folders("jobs/"):
            backend.vault.forget(job_id, backend.identity)
    return result


@dataclass
class _Pulumi:
    project: PulumiProject
    stack: str
    force: bool
    progress: Progress

    async def run(self, *words: str) -> None:
        try:
            await operations.operate(self.project, self.stack, self.progress, *words)
        except StackIsLocked as locked:
            await operations.break_lock(self.project, self.stack, locked, self.force, self.progress)
            await operations.operate(self.project, self.stack, self.progress, *words)

    async def clear_up(self, remains: "AwsCleanup | None") -> None:
        """The first refresh takes the lock, which shows that no `up` is still at work."""
        try:
            await self.run("refresh", "--clear-pending-creates")
        except StackIsLocked:
            raise
        except ClusterError as error:  # a broken state must not keep machines billing
            self.progress.note(error.message)
        if remains:
            await remains.sweep(await asyncio.to_thread(StackState.read, self.project, self.stack))
            await self.run("refresh", "--clear-pending-creates")


async def _remains(
    project: PulumiProject, stack: str, state: StackState, progress: Progress
) -> "AwsCleanup | None":
    """None for a local stack. A config that no longer parses does not stand in the way."""
    values, file = {}, project.stack_file(stack)
    with suppress(BadInput):
        values = values_in(file)
    if state.cluster or state.ids:
        on_this_machine = not any(each["type"].startswith("aws:") for each in state.resources)
    else:
        on_this_machine = not values or str(values.get("muster:backend")).lower() == "local"
    if on_this_machine and not state.home:
        return None
    from runner.backends.aws.cleanup import AwsCleanup

    return await asyncio.to_thread(AwsCleanup, project.name, stack, state, values, progress)


@asynccontextmanager
async def _without_jobs(
    backend: Backend | None, force: bool, progress: Progress, result: Teardown
) -> AsyncIterator[None]:
    """No job runs or starts inside. If the block fails, nodes take jobs again."""
    if backend is None:
        yield
        return
    result.store, client, nodes = backend.store.url, ClusterClient(backend, progress), []
    try:
        nodes = await backend.nodes()
    except MusterError:
        if on_aws(backend):  # a local stack whose folder is lost has no nodes
            raise
    try:
        drained = await drain(client, nodes, force)
        marked = [node for node in nodes if node.name not in drained.silent]
        try:
            jobs = drained.jobs
            if drained.silent and not (force or jobs):
                jobs = await asyncio.to_thread(jobs_that_report, backend.store)
            if jobs and not force:
                raise ClusterError(
                    f"Jobs are running on {backend.name}: {join_names(jobs)}.",
                    f"Wait for them, or run `down --force {backend.flags}`, which stops them and "
                    "keeps their results.",
                )
            for name, why in list(drained.silent.items())[:6]:
                progress.warn(f"{name} could not be asked about its jobs: {why}")
            if drained.busy:
                busy = [node for node in nodes if node.name in drained.busy]
                await stop_jobs(client, busy, "The stack was taken down with `down --force`.")
                result.stopped_jobs = jobs
            yield
        except BaseException:
            await undrain(client, marked)
            raise
    finally:
        await client.close()


def jobs_that_report(store: Store) -> list[str]:
    """Those with a node that has lately told the store that it is not done."""
    lately = time.time() - 4 * STATUS_EVERY
    return [
        job_id
        for job_id in store.folders("jobs/")
        if any(
            entry.modified > lately
            and json.loads(store.get(entry.key) or b"{}").get("phase", "done") != "done"
            for entry in store.list(JobKeys(job_id).statuses)
        )
    ]
