"""`launch` from its start to its end, with signals as data.

No signal raises here. Each is noted and acted on between two steps, so none can cut short the
cancellation that an earlier one began.
"""

import asyncio
import select
import signal
import sys
import time
from contextlib import closing, suppress
from typing import Any

import click

from infra.model.errors import BadInput, MusterError
from runner.cli import ending
from runner.cli.display import progress
from runner.cluster.api import AsyncCluster
from runner.concurrency import LoopThread, cancel_all
from runner.domain.job import Job
from runner.domain.outcome import Outcome
from runner.jobs.handle import AsyncJobHandle
from runner.output import Output

_LOOK_EVERY = 0.05


class Launch:
    """One run of the `launch` command."""

    def __init__(self, cluster: AsyncCluster, output: Output, detach: bool) -> None:
        self._cluster, self._output, self._detach = cluster, output, detach
        self._on_terminal = all(each and each.isatty() for each in (sys.stdin, sys.stderr))
        self._signals: list[int] = []

    def run(self, job: Job, resume: str | None, down: bool) -> tuple[str, Outcome | None]:
        """The job's id, and its outcome unless it was left running. It closes the cluster."""
        ending.on_signals(lambda signum, _: self._signals.append(signum))
        with closing(LoopThread()) as loop:
            return loop.run(self._run(job, resume, down))

    async def _run(self, job: Job, resume: str | None, down: bool) -> tuple[str, Outcome | None]:
        async with self._cluster as cluster:
            handle = await self._start(job, resume, down)
            if self._signals:
                return handle.id, await self._cancel(handle, self._follow(handle))
            if not self._detach and (outcome := await self._attend(handle)):
                return handle.id, outcome
            advising = asyncio.create_task(self._advise(handle, cluster.flags))
            if await self._ends_first(advising):
                advising.result()
            await cancel_all([advising])
            if self._signals:  # the id has not been printed, so nobody could cancel it later
                return handle.id, await self._cancel(handle, self._follow(handle))
            return handle.id, None

    async def _start(self, job: Job, resume: str | None, down: bool) -> AsyncJobHandle:
        async def start() -> AsyncJobHandle:
            cluster = self._cluster
            if self._detach and down and job.restarts and not await cluster.ensure_controller():
                raise BadInput(
                    "No controller is alive to restart the job, and then give its nodes back.",
                    f"Run `controller {cluster.flags}` first, or leave out --detach or --restarts.",
                )
            return await cluster.launch(job, resume=resume, down=down)

        starting = asyncio.create_task(start())
        if not await self._ends_first(starting):
            starting.cancel()  # only once, so that it undoes all that it had begun
        try:
            return await starting
        except (asyncio.CancelledError, MusterError):
            if self._signals:  # which may also have killed an `ssh` or a `git` of ours
                raise click.Abort from None
            raise

    async def _advise(self, handle: AsyncJobHandle, flags: str) -> None:
        progress().note(f"Follow it with `logs {handle.id} --follow {flags}`.")
        with suppress(MusterError):  # the job has started, and its id must still be printed
            if not handle.restarts or await self._cluster.ensure_controller():
                return
        wait = f"`wait {handle.id} {flags}`"
        progress().warn(f"It restarts only while {wait} or a controller is following it.")

    def _follow(self, handle: AsyncJobHandle) -> asyncio.Task[Outcome]:
        return asyncio.create_task(handle.wait(self._output))

    async def _attend(self, handle: AsyncJobHandle) -> Outcome | None:
        """Follows the job to its end. Returns None if the user chose to detach."""
        while not await self._ends_first(following := self._follow(handle)):
            if not self._on_terminal or self._signals != [signal.SIGINT]:
                return await self._cancel(handle, following)
            del self._signals[0]
            await cancel_all([following])
            choice = await self._ask()
            if choice == "detach":
                return None
            if choice == "cancel":
                return await self._cancel(handle, self._follow(handle))
        return following.result()

    async def _ask(self) -> str:
        try:
            question = "\n[c]ancel the job, [d]etach from it, or Enter to go on following? "
            click.echo(question, nl=False, err=True)
            while not (self._signals or select.select([sys.stdin], [], [], 0)[0]):
                await asyncio.sleep(_LOOK_EVERY)
            if self._signals:
                click.echo(err=True)
                return "cancel"
            answer = sys.stdin.readline()
        except OSError:  # the terminal has gone, and that never cancels
            return "detach"
        if not answer:
            return "detach"
        return {"c": "cancel", "d": "detach"}.get(answer.strip().lower()[:1], "continue")

    async def _cancel(self, handle: AsyncJobHandle, following: asyncio.Task[Outcome]) -> Outcome:
        burst_ends = time.monotonic() + ending.BURST
        await handle.ask_to_cancel()
        progress().note(f"Cancelling job {handle.id}. It will stop even if you leave now.")
        await asyncio.wait([following], timeout=max(burst_ends - time.monotonic(), 0))
        self._signals.clear()
        if await self._ends_first(following):
            return following.result()
        await cancel_all([following])
        if self._on_terminal:
            raise click.Abort
        # A script takes our end for the job's. Only its output is given up, which may be stalled.
        return await handle.cancel()

    async def _ends_first(self, task: asyncio.Task[Any]) -> bool:
        """Waits for the task to end, or for a signal."""
        while not (task.done() or self._signals):
            await asyncio.wait([task], timeout=_LOOK_EVERY)
        return task.done()
