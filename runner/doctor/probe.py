"""Asking nodes for their devices and the links between them."""

from collections.abc import Sequence
from dataclasses import replace

from runner.concurrency import gather_or_cancel
from runner.domain.hardware import NodeSpec
from runner.domain.node import Node
from runner.remote import command as remote
from runner.remote.client import ClusterClient
from runner.spec.gpu_links import NVIDIA_SMI_QUERIES, parse_nvidia_smi
from runner.spec.nodes import with_devices

_NVIDIA_SMI_TIMEOUT = 60


async def probe(client: ClusterClient, nodes: Sequence[Node]) -> tuple[list[NodeSpec], list[Node]]:
    """Returns each node's probed spec, and the nodes with the addresses that their peers use."""
    specs, ready = await client.backend.hardware(nodes, client.progress), await client.ready(nodes)
    pairs = zip(specs, ready, strict=True)
    return await gather_or_cancel(_probe(client, spec, node) for spec, node in pairs), ready


async def _probe(client: ClusterClient, spec: NodeSpec, node: Node) -> NodeSpec:
    spec = with_devices(spec, node)
    if not spec.gpus:
        return spec
    script = remote.script_for("; ".join(NVIDIA_SMI_QUERIES), {}, node.activate)
    result = await client.reach(
        node, lambda: remote.run_script(client.connections, node, script, None, _NVIDIA_SMI_TIMEOUT)
    )
    links = parse_nvidia_smi(result.stdout, spec.gpu_links)
    if not links.buses and not links.paths:
        client.progress.warn(f"nvidia-smi says nothing on {node.name}; its GPUs are unchecked.")
    elif missing := [gpu for gpu in spec.gpus if links.paths and (gpu, gpu) not in links.paths]:
        client.progress.warn(f"{node.name} has no GPU {', '.join(map(str, missing))}.")
    return replace(spec, gpu_links=links)
