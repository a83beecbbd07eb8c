"""Builds a `NodeSpec` from a host list's entry, an EC2 instance type, and `nvidia-smi`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from runner.domain.hardware import UNKNOWN_NETWORK, Bandwidth, GpuLinks, NodeSpec, SSHConfig, pcie
from runner.domain.node import Node
from runner.formats.host import Host

NVIDIA_SMI_QUERIES = (
    "nvidia-smi topo -m",
    "nvidia-smi nvlink --status",
    "nvidia-smi --query-gpu=index,pcie.link.gen.max,pcie.link.width.max --format=csv,noheader",
)
# EC2's name for a GPU → its PCIe generation, and its Gbit/s through NVSwitch where it has that.
_MODELS = {
    "V100": (3, None),  # pairs differ, so only the node can tell
    "T4": (3, None),
    "T4g": (3, None),
    "A10G": (4, None),
    "L4": (4, None),
    "L40S": (4, None),
    "A100": (4, 2400.0),
    "H100": (5, 3600.0),
    "H200": (5, 3600.0),
    "B200": (5, 7200.0),
    "B300": (5, 7200.0),
}


def from_host(host: Host) -> NodeSpec:
    stated = SSHConfig(host.user or "", host.port or 22) if host.user or host.port else None
    return NodeSpec(
        name=host.name,
        address=host.address,
        host=host.name if host.shares_address else host.address,
        slots=host.slots,
        gpus=host.gpus or (),
        cpus=host.cpus or (0,),
        devices_known=host.gpus is not None,
        ssh_group=host.ssh_group,
        ssh=host.ssh or stated,
        network=Bandwidth(host.gbps, "network_bandwidth") if host.gbps else UNKNOWN_NETWORK,
    )


def from_node(node: Node, instance_type: Mapping[str, Any] | None) -> NodeSpec:
    """A stack's node, with its entry from EC2's DescribeInstanceTypes if there is one."""
    spec = NodeSpec(
        name=node.name,
        address=node.address,
        host=node.hostname or node.name,
        pool=node.pool,
        ssh_group=node.pool,
        ssh=SSHConfig(node.ssh_user or "", node.ssh_port or 22),
        instance_type=node.instance_type,
        zone=node.zone,
        switches=node.switches,
    )
    spec = with_devices(spec, node)
    return _with_instance_data(spec, node, instance_type) if instance_type else spec


def with_devices(spec: NodeSpec, node: Node) -> NodeSpec:
    """Adds the node's devices. With no accelerator, each slot is a CPU for an AutoDist replica."""
    if node.gpus is not None:
        return spec  # the user listed them
    gpus = tuple(range(node.accelerators)) if node.accelerator == "nvidia" else ()
    cpus = (0,) if node.accelerator else tuple(range(node.slots or 1))
    return replace(spec, slots=node.slots, gpus=gpus, cpus=cpus, devices_known=bool(node.slots))


def _with_instance_data(spec: NodeSpec, node: Node, info: Mapping[str, Any]) -> NodeSpec:
    for gpu in info.get("GpuInfo", {}).get("Gpus", [])[:1]:
        spec = replace(spec, gpu_links=links_of_model(gpu["Name"]))
    network = info["NetworkInfo"]
    cards = sorted(network.get("NetworkCards", []), key=lambda card: card["NetworkCardIndex"])
    # The baseline, since "up to" lasts only as long as the burst credits do.
    rates = [card.get("BaselineBandwidthInGbps", 0) for card in cards]
    if not rates or not rates[0]:
        return spec
    spec = replace(spec, network=Bandwidth(rates[0], f"baseline of {node.instance_type}"))
    if not node.efa_interfaces:
        return spec
    # Where there are fewer EFAs than cards, it is the first card that has none.
    total = sum(rates[-node.efa_interfaces :])
    return replace(
        spec, efa=Bandwidth(total, f"{node.efa_interfaces} x EFA of {node.instance_type}")
    )


def links_of_model(model: str) -> GpuLinks:
    if model not in _MODELS:
        return GpuLinks()
    generation, nvswitch = _MODELS[model]
    source = f"usual for {model}"
    peer = Bandwidth(nvswitch, f"NVSwitch, {source}") if nvswitch else None
    return GpuLinks(pcie(generation, 16, source), peer)


def parse_nvidia_smi(text: str, known: GpuLinks) -> GpuLinks:
    """`known`, refined by the answers to `NVIDIA_SMI_QUERIES`. Any of them may be missing."""
    paths: dict[tuple[int, int], str] = {}
    buses: dict[int, Bandwidth] = {}
    speeds: dict[int, float] = {}
    columns: list[int] = []
    gpu = None
    for line in re.sub(r"\x1b\[[\d;]*m", "", text).splitlines():
        words = line.split()
        if match := re.match(r"GPU (\d+):", line):
            gpu = int(match[1])
        elif (match := re.match(r"\s*Link \d+: (\d+(?:\.\d+)?) GB/s", line)) and gpu is not None:
            speeds[gpu] = max(speeds.get(gpu, 0.0), float(match[1]) * 8)
        elif match := re.fullmatch(r"(\d+), ([1-6]), (\d+)", line.strip()):
            buses[int(match[1])] = pcie(int(match[2]), int(match[3]), "from nvidia-smi")
        elif words and re.fullmatch(r"GPU\d+", words[0]):
            if "X" in words:
                row = zip(columns, words[1:], strict=False)
                paths |= {(int(words[0][3:]), column): path for column, path in row}
            else:
                columns = [int(word[3:]) for word in words if re.fullmatch(r"GPU\d+", word)]
    return GpuLinks(known.usual_bus, known.usual_peer, buses, paths, speeds)
