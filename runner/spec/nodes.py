"""Builds a `NodeSpec` from a host list's entry, or from a node and its EC2 instance type."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from runner.domain.hardware import UNKNOWN_NETWORK, Bandwidth, NodeSpec, SSHConfig
from runner.domain.node import Node
from runner.formats.host import Host
from runner.spec.gpu_links import links_of_model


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
