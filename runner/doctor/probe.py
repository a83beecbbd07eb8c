"""Gathers what the source, EC2 and, if asked, the nodes themselves know of the hardware."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from infra.model.errors import ClusterError
from runner.backends.hosts import HostsBackend
from runner.concurrency import gather_or_cancel
from runner.domain.node import Node
from runner.remote import command as remote
from runner.remote.client import ClusterClient
from runner.remote.routes import Routes
from runner.spec.devices import SSHConfig
from runner.spec.gpu_links import QUESTIONS, parse_nvidia_smi
from runner.spec.nodes import NodeSpec, from_host, from_node, with_devices

_NVIDIA_SMI_TIMEOUT = 60


async def stated(client: ClusterClient, nodes: Sequence[Node]) -> list[NodeSpec]:
    """What can be known without connecting to any node."""
    backend = client.backend
    if not isinstance(backend, HostsBackend):
        types = await _instance_types(client, nodes)
        return [from_node(node, types.get(node.instance_type or "")) for node in nodes]
    routes = Routes()

    async def as_ssh_sees_it(node: Node) -> NodeSpec:
        spec = from_host(backend.hosts[node.name])
        if (node.ssh_user and node.ssh_port) or not shutil.which("ssh"):
            return spec
        route = await routes.of(await backend.login(node))
        ssh = replace(spec.ssh or SSHConfig(), username=route.user, port=route.port)
        return replace(spec, ssh=ssh)

    return await gather_or_cancel(map(as_ssh_sees_it, nodes))


async def probed(client: ClusterClient, nodes: Sequence[Node]) -> tuple[list[NodeSpec], list[Node]]:
    """Also returns the nodes, now with the addresses at which they reach one another."""
    specs, ready = await stated(client, nodes), await client.ready(nodes)
    pairs = zip(specs, ready, strict=True)
    return await gather_or_cancel(_probe(client, spec, node) for spec, node in pairs), ready


async def _probe(client: ClusterClient, spec: NodeSpec, node: Node) -> NodeSpec:
    spec = with_devices(spec, node)
    if not spec.gpus:
        return spec
    script = remote.script_for("; ".join(QUESTIONS), {}, node.activate)
    result = await client.reach(
        node, lambda: remote.run(client.connections, node, script, None, _NVIDIA_SMI_TIMEOUT)
    )
    links = parse_nvidia_smi(result.stdout, spec.gpu_links)
    if not links.buses and not links.paths:
        client.progress.warn(f"nvidia-smi says nothing on {node.name}; its GPUs are unchecked.")
    elif missing := [gpu for gpu in spec.gpus if links.paths and (gpu, gpu) not in links.paths]:
        client.progress.warn(f"{node.name} has no GPU {', '.join(map(str, missing))}.")
    return replace(spec, gpu_links=links)


async def _instance_types(client: ClusterClient, nodes: Sequence[Node]) -> dict[str, Any]:
    if not (names := sorted({node.instance_type for node in nodes if node.instance_type})):
        return {}
    from infra.aws.limits import describe_types
    from runner.backends.aws.backend import AwsBackend
    from runner.backends.aws.calls import call_aws

    assert isinstance(client.backend, AwsBackend)
    try:
        described = await call_aws(describe_types, client.backend.account, names)
    except ClusterError as error:
        client.progress.warn(f"Network speeds are unknown: {error.message}")
        return {}
    return {each["InstanceType"]: each for each in described}
