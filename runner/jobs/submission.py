"""From a user's job to a record, a snapshot and secrets. Every check that needs no node is here."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from infra.model.errors import BadInput
from runner.domain.job import Job
from runner.domain.records import JobRecord
from runner.jobs import checks
from runner.jobs.job_store import new_id
from runner.jobs.sharing import ignore_patterns
from runner.remote import git
from runner.remote.workdir import Snapshot, take_snapshot


@dataclass(frozen=True)
class Submission:
    """All that is needed to start a job: its record, its code and its secrets."""

    record: JobRecord
    snapshot: Snapshot | None
    """None for a job whose code is in the store."""
    secrets: dict[str, str] = field(repr=False)


def prepare(job: Job, cluster: str, nodes: int) -> Submission:
    """`job` already has the stack's defaults."""
    command = checks.command_of(job)
    secrets = checks.secrets_of(job, os.environ)
    ignore_patterns(job.outputs_ignore)
    commit: str | None
    if job.git:
        if os.path.isabs(job.workdir or "") or ".." in Path(job.workdir or "").parts:
            raise BadInput(
                "With `git`, `workdir` is a folder in the repository.",
                "Make it relative, or leave it out.",
            )
        checkout, commit = git.check_out(job.git)
        workdir, project, dirty = (
            checkout / (job.workdir or ""),
            f"{job.git.url} {job.workdir}",
            False,
        )
        snapshot = take_snapshot(workdir, job.files)
    else:
        workdir = Path(job.workdir or ".").expanduser().resolve()
        snapshot, project = take_snapshot(workdir, job.files), str(workdir)
        commit, dirty = git.describe(workdir)
    where = job.git.url if job.git else str(workdir)
    checks.check_script(job, snapshot.hashes, where, lambda name: (workdir / name).exists())

    def read(name: str) -> str:
        source = snapshot.sources.get(snapshot.hashes[name])
        return Path(source).read_text(errors="replace") if source else ""

    record = JobRecord(
        id=new_id(),
        name=job.name,
        created=time.time(),
        cluster=cluster,
        job=job.given(),
        command=command,
        code_hash=snapshot.id,
        commit=commit,
        dirty=dirty,
        setup=checks.setup_of(job, project, snapshot.hashes, read),
        nodes=nodes,
    )
    return Submission(record, snapshot, secrets)
