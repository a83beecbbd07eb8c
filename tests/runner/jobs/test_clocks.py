"""What a reader with only the store concludes, when its clock is wrong."""

import asyncio
import os
import time

import pytest

from runner import Cluster
from runner.domain.records import Attempt, AttemptNode, JobRecord
from runner.jobs.job_store import JobStore, new_id
from runner.node.protocol import new_status
from runner.stack.down import _jobs_that_report
from runner.store.folder import FolderStore


@pytest.mark.parametrize("skew", [-300, 0, 300])
@pytest.mark.parametrize(
    ("reported", "age", "cause"),
    [(True, 0, None), (False, 0, None), (True, 250, "node_lost"), (False, 250, "never_started")],
)
def test_silence_is_measured_by_the_store(tmp_path, monkeypatch, skew, reported, age, cause):
    job_store, real = JobStore(FolderStore(tmp_path), new_id()), time.time
    fields = {"job": {"run": ["true"]}, "command": ["true"], "code_hash": "", "nodes": 1}
    node = AttemptNode(name="gpu-0", pool="gpu", slots=1, processes=1)

    async def write():
        await job_store.add_record(JobRecord(id=job_store.id, created=0, cluster="c", **fields))
        await job_store.create_attempt(Attempt(number=0, started=real() - age, nodes=[node]))
        if reported:
            await job_store.put_status(0, 0, new_status())

    asyncio.run(write())
    for file in tmp_path.rglob("*.json"):
        os.utime(file, (real() - age,) * 2)
    monkeypatch.setattr(time, "time", lambda: real() + skew)
    assert bool(_jobs_that_report(job_store.store)) == (reported and not age)
    with Cluster.from_store(tmp_path) as cluster:
        (job,) = cluster.jobs()
    assert job.state == ("failed" if cause else "running")
    assert (job.failure and job.failure.cause) == cause
