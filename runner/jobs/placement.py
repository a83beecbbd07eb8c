"""Which pools a job may use, how many nodes it takes from each, and its share of a node. Pure."""

from collections.abc import Mapping, Sequence

from infra.model.errors import BadInput, suggest
from runner.domain.backend import Pool
from runner.domain.job import Job
from runner.domain.node import Node
from runner.launchers.base import Share
from runner.text import plural


def pools_for(job: Job, pools: Mapping[str, Pool], head: str | None) -> list[Pool]:
    """Ray's head runs in the head pool. Others leave it out unless it is asked for or alone."""
    if job.pool is not None and job.pool not in pools:
        raise BadInput(f"There is no pool '{job.pool}'.", suggest(job.pool, pools))
    names = [job.pool] if job.pool else [name for name in pools if name != head] or list(pools)
    if job.launcher == "ray" and head:
        names = list(dict.fromkeys([head, *names]))
    return [pools[name] for name in names]


def counts_for(job: Job, pools: Sequence[Pool], sizes: Mapping[str, int]) -> dict[str, int]:
    """What is there is used first. A pool grows only for the rest."""
    counts = {pool.name: sizes.get(pool.name, 0) for pool in pools}
    if job.launcher == "ray":
        counts[pools[0].name] = max(counts[pools[0].name], 1)
    wanted = job.nodes or sum(counts.values()) or sum(pool.nodes for pool in pools) or 1
    limits = {
        pool.name: max(pool.max_nodes * pool.resizable, counts[pool.name], pool.nodes)
        for pool in pools
    }
    if wanted > sum(limits.values()):
        which = " and ".join(f"'{pool.name}'" for pool in pools)
        can_grow = all(pool.resizable for pool in pools)
        raise BadInput(
            f"The job asks for {plural(wanted, 'node')}, but pool {which} may have only "
            f"{sum(limits.values())}.",
            "Ask for fewer" + (", or raise `max_nodes` and run `pulumi up`." if can_grow else "."),
        )
    left = wanted
    for name in counts:
        counts[name] = min(counts[name], left)
        left -= counts[name]
    for bounds in ({pool.name: pool.nodes for pool in pools}, limits):
        for name in counts:
            more = max(0, min(bounds[name] - counts[name], left))
            counts[name] += more
            left -= more
    return {name: count for name, count in counts.items() if count}


def share_of(job: Job, node: Node) -> Share:
    assert node.slots
    whole_node = job.launcher in ("shell", "ray")
    if whole_node and job.nproc_per_node not in (None, 1):
        raise BadInput(
            f"`{job.launcher}` runs the command once, so `nproc_per_node` means nothing to it.",
            "Use `slots_per_node` to take part of a node.",
        )
    slots = job.slots_per_node or (None if whole_node else job.nproc_per_node) or node.slots
    if slots > node.slots:
        crowd = f", or set `slots_per_node` to {node.slots} so that processes share slots"
        raise BadInput(
            f"The job needs {slots} slots on each node, but {node.name} has {node.slots}.",
            "Ask for fewer" + ("." if job.slots_per_node else crowd + "."),
        )
    return Share(node, 1 if whole_node else job.nproc_per_node or slots, slots)


def check_can_shrink(pool: Pool) -> None:
    if not pool.resizable:
        raise BadInput(
            f"--down cannot give back nodes of pool '{pool.name}', whose size is fixed.",
            "Leave --down out, or use a stack's pool with `provision: asg`.",
        )
