"""Resizing a pool, without ever taking a node from a job."""

from collections.abc import Sequence
from dataclasses import dataclass

from infra.model.errors import BadInput, ClusterError, suggest
from runner.domain.backend import Backend, StackBackend
from runner.domain.node import Node
from runner.domain.status import on_aws
from runner.remote.client import ClusterClient
from runner.remote.drain import Drained, drain, undrain
from runner.text import join_names, plural


@dataclass(frozen=True)
class Scaled:
    pool: str
    size: int
    added: list[Node]
    removed: list[Node]


def checked_pool(backend: Backend, name: str | None, count: int) -> str:
    if not isinstance(backend, StackBackend):
        raise BadInput(f"The machines of {backend.name} are not Muster's to resize.", "Edit it.")
    if name is None:
        workers = [each for each in backend.pools if each != backend.head] or list(backend.pools)
        if len(workers) > 1:
            raise BadInput(
                f"There are several pools in {backend.name}: {', '.join(workers)}.",
                f"Name one, as in `scale {backend.flags} {workers[0]}={count}`.",
            )
        name = workers[0]
    if (pool := backend.pools.get(name)) is None:
        raise BadInput(
            f"There is no pool '{name}' in {backend.name}.", suggest(name, backend.pools)
        )
    if not pool.resizable and count != pool.nodes:
        raise BadInput(
            f"Pool '{name}' is a fleet, which is fixed at {plural(pool.nodes, 'node')}.",
            "Use `provision: asg` for a pool that can be resized.",
        )
    if not pool.min_nodes <= count <= pool.max_nodes:
        raise BadInput(
            f"Pool '{name}' may have {pool.min_nodes} to {pool.max_nodes} nodes, not {count}.",
            f"Change its `min_nodes` or `max_nodes`, and run `up {backend.flags}`.",
        )
    return name


def leaving_order(nodes: Sequence[Node]) -> list[Node]:
    """From a pool in node order: the outdated first, then the dearer, then the newest."""
    return sorted(nodes, key=lambda node: (node.outdated, not node.spot))[::-1]


async def scale(
    client: ClusterClient, count: int, name: str | None, wait: float | None, force: bool
) -> Scaled:
    backend, progress = client.backend, client.progress
    pool, aws = checked_pool(backend, name, count), on_aws(backend)
    if aws and aws.output.pools[pool].aws_scales_in:
        progress.warn(f"Pool '{pool}' has `scale_on_cpu`, so AWS will go on resizing it.")
    removed = await shrink(client, pool, count, force)
    if aws:
        added = await aws.capacity.acquire(pool, count, progress, wait=wait)
    else:
        added = await backend.acquire(pool, count, progress)
    try:
        # Those that were here before may be out of reach, and that does not undo a resize.
        nodes = [node for node in await backend.nodes() if node.pool == pool]
        await client.ready(added or ([] if removed else nodes))
    except BaseException:
        spared = (await drain(client, added)).busy
        if gone := await backend.remove([node for node in added if node.name not in spared]):
            progress.note(f"Gave back {plural(len(gone), 'node')} of pool '{pool}'.")
        raise
    return Scaled(pool, count, added, removed)


async def shrink(client: ClusterClient, pool: str, count: int, force: bool = False) -> list[Node]:
    """Down to `count`, or not at all. `force` also takes nodes that cannot be asked."""
    backend = client.backend
    nodes = [node for node in await backend.nodes() if node.pool == pool]
    leaving = await _drain_some(client, leaving_order(nodes), len(nodes) - count, force)
    removed: list[Node] = []
    try:
        if (aws := on_aws(backend)) and backend.pools[pool].resizable:
            await aws.capacity.trim(pool, count)
        removed = await backend.remove(leaving)
    finally:
        gone = {node.name for node in removed}
        await undrain(client, staying := [node for node in leaving if node.name not in gone])
    if staying:
        raise ClusterError(
            f"{join_names([n.name for n in staying])} could not be removed from pool '{pool}'.",
            f"Its size changed meanwhile. See `status {backend.flags}`, and try again.",
        )
    return removed


async def _drain_some(
    client: ClusterClient, candidates: Sequence[Node], wanted: int, force: bool
) -> list[Node]:
    """Asks no more nodes than it must, since a drained one turns jobs away."""
    found, left = Drained(), list(candidates)
    try:
        while left and (lacking := wanted - len(found.idle)) > 0:
            drained, left = await drain(client, left[:lacking]), left[lacking:]
            found.idle += drained.idle
            found.busy |= drained.busy
            found.silent |= drained.silent
        leaving = found.idle + [node for node in candidates if force and node.name in found.silent]
        if len(leaving) < wanted:
            raise too_busy(client.backend, found, wanted)
    except BaseException:
        await undrain(client, found.idle)
        raise
    return leaving[: max(wanted, 0)]


def too_busy(backend: Backend, found: Drained, wanted: int) -> ClusterError:
    reasons = [f"  {node} runs {join_names(jobs)}" for node, jobs in found.busy.items()]
    reasons += [f"  {node} may be running a job: {why}" for node, why in found.silent.items()]
    fixes = [f"Wait for the jobs, or `cancel {backend.flags} JOB`."] * bool(found.busy)
    if found.silent:
        fixes.append(
            f"If your address has changed, run `allow {backend.flags}`. "
            "`scale --force` removes nodes that do not answer."
        )
    summary = f"{plural(wanted, 'node')} would have to go, and {len(found.idle)} can:"
    return ClusterError("\n".join([summary, *reasons[:12]]), " ".join(fixes))
