"""A supervisor from start to end: run the attempt, send its results, and free the node."""

from __future__ import annotations

import asyncio
import os
import shutil
from contextlib import suppress

from .. import claims, disk, logformat
from ..outputs.uploader import Uploader
from ..paths import AttemptDir
from ..protocol import NodeStatus, StartRequest, Task, failure, new_status
from ..workspace import snapshot, worktree
from ..workspace.prepare import protect_from_scale_in
from .attempt import Supervisor
from .log_writer import LogWriter, Pipes


def supervise(
    start: StartRequest, paths: AttemptDir, pipes: Pipes, slots: list[int], crash: str | None
) -> None:
    """`crash` says how an earlier supervisor of this attempt ended, if there was one."""
    task = start["task"]
    status: NodeStatus = disk.read_json(paths.status) or new_status()
    if crash and paths.log.exists():
        os.truncate(paths.log, logformat.whole_size(str(paths.log)))
    log_writer = LogWriter(paths.log, pipes, start["secrets"].values())
    log_writer.start()
    uploader = Uploader(task, paths, lambda text: supervisor.warn(text))
    supervisor = Supervisor(start, paths, status, log_writer, uploader)
    # Not asyncio.run, which would wait for threads that are restoring files nobody needs now.
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    loop.run_until_complete(supervisor.run_after_crash(crash) if crash else supervisor.run(slots))

    disk.remove(paths.ballast)
    log_writer.close()
    # The log first, in case time runs out. The status goes on showing life while outputs are sent.
    uploader.stop_repeating("status")
    uploader.retry(lambda: uploader.send_status(status))
    uploader.repeat("status", lambda: uploader.send_status(status))
    uploader.stop_repeating("outputs")
    keep_outputs = paths.restored.exists() and _send_outputs(
        supervisor, uploader, paths, task, crash
    )
    if left := _tidy(paths, keep_outputs):
        log_writer.note(f"The job left {left} in {paths.work}. Only $MUSTER_OUTPUT_DIR is stored.")
    uploader.stop_repeating("status")
    status["phase"], status["log_size"] = "done", paths.log.stat().st_size
    if reason := uploader.retry(lambda: uploader.send_status(status)):
        status["warnings"].append(f"The log is not in the store ({reason}); it is in {paths.log}.")
    release(task, paths, status)


def _send_outputs(
    supervisor: Supervisor, uploader: Uploader, paths: AttemptDir, task: Task, crash: str | None
) -> bool:
    """Whether anything is left that the store lacks."""
    unsent: set[str] = set()

    def send() -> None:
        if crash:
            uploader.outputs.take_over()
        unsent.update(uploader.outputs.send(lambda: supervisor.writes.unfinished, final=True))

    if reason := uploader.retry(send):
        text = f"The outputs could not be stored ({reason}). They are in {paths.output}."
        supervisor.warn(text)
        claims.note_unsent(paths.node, paths.job_id, True)
        supervisor.status["failures"].append(failure(task["node"]["name"], "store", text))
        return True
    if unsent:
        names = ", ".join(sorted(unsent)[:5]) + (", ..." if len(unsent) > 5 else "")
        supervisor.warn(f"Possibly half-written or unreadable, so never restored: {names}")
    return bool(unsent)


def _tidy(paths: AttemptDir, keep_outputs: bool) -> str:
    """Removes what is stored or can be made again. Describes what the job made and we keep."""
    shutil.rmtree(paths.scratch, ignore_errors=True)
    if not keep_outputs:
        shutil.rmtree(paths.output, ignore_errors=True)
    made = []
    with suppress(OSError, ValueError):
        made = worktree.retire(paths)
        snapshot.prune(paths.node)
    return ", ".join(made[:3]) + (f" and {len(made) - 3} more" if len(made) > 3 else "")


def release(task: Task, paths: AttemptDir, status: NodeStatus) -> None:
    """Says `done` under the claims' lock, so that whoever reads it finds the slots free."""
    with claims.releasing(paths) as last:
        if last:
            with suppress(OSError):
                protect_from_scale_in(task, False)
        with suppress(OSError):
            shutil.rmtree(paths.run.root)
        # Another node's failure may yet call for a restart, which then grows the pool again.
        if task["leave"] and task["aws"] and (status["succeeded"] or not task["restarts_left"]):
            with suppress(OSError):
                (paths.node.claims / "leave").touch()
        disk.write_json(paths.status, status)
