"""Starting a job's next attempt, with new nodes in place of those that it lost."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from infra.model.errors import ClusterError
from runner.concurrency import gather_or_cancel
from runner.domain.job import Job
from runner.domain.node import Node
from runner.domain.outcome import Verdict
from runner.domain.records import Attempt
from runner.jobs.claims import SlotsBusy
from runner.jobs.start import start_on_enough
from runner.jobs.submission import Submission
from runner.remote.agent import AgentClient
from runner.remote.client import ClusterClient
from runner.text import join_names

_LEAST_WAIT_FOR_RETURN = 30.0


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
    # Those that earlier attempts lost are used again only if they answer.
    lost_before = {name for each in earlier if each.previous for name in each.previous.lost}
    lost_before -= {member.name for member in last.nodes}
    live = await backend.nodes()
    usable = {node.name for node in live if node.pool in counts} - {*verdict.lost, *lost_before}
    if len(usable) >= len(last.nodes):
        replaced |= lost_before | {node.name for node in doubtful}
        doubtful = []
    else:
        doubtful += [node for node in live if node.name in lost_before]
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
    with suppress(ClusterError):
        return bool(await client.call_once(node, 10, AgentClient.clock))
    return False
