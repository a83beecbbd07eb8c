"""Migrates an attempt that version 1 of the node's code began, so that today's can end it."""

from __future__ import annotations

from contextlib import suppress

from ..paths import AttemptDir
from ..protocol import TASK_VERSION, FolderSpec, Task
from ..workspace.job_folder import JobFolder
from ..workspace.worktree import Layout


def upgraded(task: Task, paths: AttemptDir) -> Task:
    """Its outputs move to a job's folder. Its working directory was never stored, and stays."""
    if task["version"] == TASK_VERSION:
        return task
    root = str(paths.node.root / "runs")
    spec = FolderSpec(
        root=root, name=task["job_id"], sharing="none", clients=[], ignore=[], restore="all"
    )
    folder = JobFolder.of(spec)
    with suppress(OSError):
        if (
            (paths.root / "restored.json").exists()
            and (paths.job / "output").is_dir()
            and folder.try_turn()
        ):
            folder.begin(task["job_id"], task["attempt"], True, on_instance_storage=False)
            (folder.disk / "work").mkdir(parents=True, exist_ok=True)
            Layout({}, {}, []).save(folder.laid_out)
            (paths.job / "output").rename(folder.disk / "output")
    folder.end_turn()
    return {**task, "version": TASK_VERSION, "folder": spec}
