"""Getting a job its nodes, replacing those that it lost, and giving them back."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from infra.model.errors import ClusterError, MusterError
from runner.concurrency import gather_or_cancel
from runner.domain.job import Job
from runner.domain.node import Node
from runner.domain.records import Attempt, Verdict
from runner.jobs.claims import SlotsBusy
from runner.jobs.start import start_attempt
from runner.jobs.submission import Submission
from runner.remote.client import ClusterClient
from runner.text import join_names, plural

_LEAST_WAIT_FOR_RETURN = 30.0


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
            await release_nodes(client, added, even_if_unreachable=True)
        raise


async def restart(
    client: ClusterClient, submission: Submission, earlier: Sequence[Attempt], verdict: Verdict
) -> None:
    """Starts the next attempt on as many nodes as the last, unless somebody else does."""
    backend, last = client.backend, earlier[-1]
    lost = [node for node in await backend.nodes() if node.name in verdict.lost]
    replaceable = [node for node in lost if backend.pools[node.pool].resizable]
    replaced = (
        {node.name for node in await backend.remove(replaceable, replace=True)}
        if replaceable
        else set()
    )
    counts = Counter(member.pool for member in last.nodes)
    # A machine that nobody can replace may come back, as after a reboot.
    doubtful = [node for node in lost if node.name not in replaced]
    timeout = max(5 * Job(**submission.record.job).lost_after, _LEAST_WAIT_FOR_RETURN)
    give_up = time.monotonic() + timeout
    while True:
        answers = await gather_or_cancel(_answers(client, node) for node in doubtful)
        absent = {node.name for node, there in zip(doubtful, answers, strict=True) if not there}
        spare = sum(
            node.pool in counts and node.name not in absent for node in await backend.nodes()
        )
        try:
            if absent and spare < len(last.nodes):
                raise SlotsBusy(
                    f"{join_names(sorted(absent))} did not come back, and nothing can replace it."
                )
            await start_on_enough(client, submission, counts, earlier, verdict, replaced | absent)
            return
        except SlotsBusy as error:
            if time.monotonic() > give_up:
                raise
            client.progress.waiting(f"Waiting to restart. {error.message}")
            await asyncio.sleep(2)
        finally:
            client.progress.waiting(None)


async def _answers(client: ClusterClient, node: Node) -> bool:
    with suppress(ClusterError, TimeoutError):
        async with asyncio.timeout(10):
            await (await client.agent(node)).call("clock")
            return True
    return False


async def release_nodes(
    client: ClusterClient, nodes: Sequence[Node], even_if_unreachable: bool = False
) -> None:
    """Removes those of `nodes` that have no other job, no unsent results and no controller."""

    async def is_ours_to_remove(node: Node) -> bool:
        try:
            async with asyncio.timeout(10):
                agent = await client.agent(node)
                needed = (await agent.call("claims"))["needed"]
                return not (needed or await agent.call("drain", force=False))
        except (ClusterError, TimeoutError):
            return even_if_unreachable

    nodes = [node for node in nodes if client.backend.pools[node.pool].resizable]
    free = await gather_or_cancel(map(is_ours_to_remove, nodes))
    drained = [node for node, ours in zip(nodes, free, strict=True) if ours]
    removed: list[Node] = []
    try:
        removed = await client.backend.remove(drained) if drained else []
    finally:
        gone = {node.name for node in removed}
        for node in drained:
            if node.name not in gone:
                with suppress(MusterError):
                    await (await client.agent(node)).call("undrain")
    if removed:
        client.progress.note(f"Gave back {plural(len(removed), 'node')}.")
