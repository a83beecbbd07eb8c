"""Many followers must leave their leader the time to answer."""

import asyncio
from itertools import pairwise

import pytest

from runner.node.paths import NodeDir
from runner.node.supervisor import heartbeat, tls


def follower(tmp_path, nodes):
    task = {
        "limits": {"lost_after": 120},
        "nodes": [f"n{rank}" for rank in range(nodes)],
        "chief_address": "127.0.0.1",
    }
    paths = NodeDir(tmp_path).attempt("job", 0)
    paths.root.mkdir(parents=True)
    paths.run_link.symlink_to(tmp_path)
    return heartbeat.Follower({"task": task, "ports": {"heartbeat_port": 1}}, paths, lambda: None)


@pytest.mark.parametrize(("nodes", "beat"), [(2, 2), (64, 2), (256, 8), (4000, 20)])
def test_heartbeats_slow_down_as_a_job_grows_but_six_fit_in_lost_after(tmp_path, nodes, beat):
    assert follower(tmp_path, nodes).beat == beat


def test_a_follower_that_gets_no_answer_asks_less_often_and_waits_longer(tmp_path, monkeypatch):
    waits, pauses = [], []

    async def connect(address, port, identity, timeout):
        waits.append(timeout)
        raise TimeoutError if len(waits) < 30 else ZeroDivisionError

    async def sleep(seconds):
        pauses.append(seconds)

    async def try_to_join():
        await (node := follower(tmp_path, 2)).join()
        await node._listener

    monkeypatch.setattr(tls, "connect", connect)
    monkeypatch.setattr(asyncio, "sleep", sleep)
    with pytest.raises(ZeroDivisionError):
        asyncio.run(try_to_join())
    assert waits[:6] == [6, 12, 18, 24, 30, 30]
    assert pauses[0] < 0.02
    assert all(later > earlier for earlier, later in pairwise(pauses[:13:4]))
    assert all(1 <= pause <= 2 for pause in pauses[15:])
