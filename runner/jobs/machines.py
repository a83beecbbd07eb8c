"""Telling a job's own machines from others of the same name, where clusters share a store."""

import hashlib
from collections.abc import Mapping, Sequence

from infra.model.errors import BadInput
from runner.concurrency import gather_or_cancel
from runner.domain.node import Node
from runner.domain.records import Attempt
from runner.remote.client import ClusterClient
from runner.remote.routes import Route


def machine_of(route: Route) -> str:
    """A digest of where a login leads, whatever the host is called."""
    jump = machine_of(route.jump) if route.jump else None
    where = (route.user, route.host, route.port, route.proxy_command, jump)
    return hashlib.sha256(ascii(where).encode()).hexdigest()[:16]


async def machines_of(client: ClusterClient, nodes: Sequence[Node]) -> dict[str, str]:
    """Each node's machine, by name. It is empty for a stack, whose identity says as much."""
    if not client.backend.shares_store:
        return {}

    async def one(node: Node) -> tuple[str, str]:
        try:
            route = await client.connections.routes.of(await client.backend.login(node))
        except BadInput:  # stored jobs can be read whatever is wrong with the SSH config
            return node.name, ""
        return node.name, machine_of(route)

    return dict(await gather_or_cancel(map(one, nodes)))


def ran_here(attempt: Attempt, origin: str | None, machines: Mapping[str, str]) -> bool:
    """Whether it was started through these very files, or on one of these machines.

    An attempt from before machines were recorded has only its nodes' names to go by.
    """
    ours = set(machines.values())
    return attempt.origin == origin or any(
        member.machine in ours if member.machine else member.name in machines
        for member in attempt.nodes
    )


async def owned(client: ClusterClient, attempts: Sequence[Attempt]) -> list[bool]:
    """For each attempt, whether it is this cluster's and not another's in the same store."""
    backend = client.backend
    if not backend.shares_store or all(each.origin == backend.origin for each in attempts):
        return [True] * len(attempts)
    machines = await machines_of(client, await backend.nodes())
    return [bool(each.nodes) and ran_here(each, backend.origin, machines) for each in attempts]
