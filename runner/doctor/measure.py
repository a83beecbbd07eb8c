"""Asks nodes for their devices and links, and measures the network between pairs of them.

Measuring runs `node/bin/measure.py` on each node.
"""

import json
import secrets
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from infra.model.errors import BadInput, ClusterError
from runner.concurrency import gather_or_cancel
from runner.domain.hardware import NodeSpec
from runner.domain.node import Node
from runner.node.bin.measure import MARK
from runner.remote import command as remote
from runner.remote.agent import package
from runner.remote.client import ClusterClient
from runner.remote.connections import Session
from runner.remote.errors import broken
from runner.spec.measurements import Measurement, rounds
from runner.spec.nodes import NVIDIA_SMI_QUERIES, parse_nvidia_smi, with_devices
from runner.spec.resource_spec import ResourceSpec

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
        node, lambda: remote.run_script(client, node, script, None, _NVIDIA_SMI_TIMEOUT)
    )
    links = parse_nvidia_smi(result.stdout, spec.gpu_links)
    if not links.buses and not links.paths:
        client.progress.warn(f"nvidia-smi says nothing on {node.name}; its GPUs are unchecked.")
    elif missing := [gpu for gpu in spec.gpus if links.paths and (gpu, gpu) not in links.paths]:
        client.progress.warn(f"{node.name} has no GPU {', '.join(map(str, missing))}.")
    return replace(spec, gpu_links=links)


async def measure(client: ClusterClient, seconds: float, most_rounds: int) -> ResourceSpec:
    """Returns the probed spec, with TCP measured both ways between pairs of nodes."""
    if not 0 < seconds <= 600 or most_rounds < 1:
        raise BadInput("Measuring needs 1 or more rounds, of above 0 and up to 600 seconds.")
    specs, ready = await probe(client, await client.select(None))
    nodes = {spec.host: node for spec, node in zip(specs, ready, strict=True)}
    # The nodes are ready, so they have our code.
    command = f"exec python3 -I -S ~/.muster/code/{package()[0]}/muster_node/bin/measure.py"
    token = secrets.token_hex(16)
    sessions: dict[str, Session] = {}
    ports: dict[str, int] = {}

    async def request(host: str, about: str, **fields: Any) -> dict[str, Any]:
        fields |= {"address": nodes[about].address, "token": token}
        try:
            sessions[host].stdin.write(json.dumps(fields).encode() + b"\n")
            while line := await sessions[host].stdout.readline():
                if line.startswith(MARK.encode()):
                    return dict(json.loads(line[len(MARK) :]))
        except broken():
            pass
        raise ClusterError(
            f"Lost {nodes[host].name} while measuring.", f"Run `doctor {client.backend.flags}`."
        )

    async def start(host: str) -> None:
        node = nodes[host]
        opening = client.connections.session
        sessions[host] = await client.reach(
            node, lambda: stack.enter_async_context(opening(node, command))
        )
        if "error" in (reply := await request(host, host)):
            raise ClusterError(f"{node.name} cannot listen on {node.address}: {reply['error']}.")
        ports[host] = reply["port"]

    async def both_ways(a: str, b: str) -> list[Measurement]:
        return [
            Measurement(sender, to, **await request(sender, to, port=ports[to], seconds=seconds))
            for sender, to in ((a, b), (b, a))
        ]

    results: list[Measurement] = []
    schedule = rounds(list(nodes), most_rounds)
    async with AsyncExitStack() as stack:
        stack.callback(client.progress.waiting, None)
        await gather_or_cancel(map(start, nodes))
        for number, pairs in enumerate(schedule, 1):
            client.progress.waiting(f"Measuring: round {number} of {len(schedule)}")
            for found in await gather_or_cancel(both_ways(a, b) for a, b in pairs):
                results += found
    return ResourceSpec.of(specs, results)
