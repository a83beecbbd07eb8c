"""A resource spec as JSON data, and as AutoDist's file."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import combinations
from typing import Any

import yaml

from runner.spec.devices import SSHConfig
from runner.spec.measurements import Measurement
from runner.spec.nodes import UNKNOWN_NETWORK, NodeSpec

VERSION = 1


def as_json(
    nodes: Sequence[NodeSpec], measurements: Sequence[Measurement], slow: Mapping[str, str]
) -> dict[str, Any]:
    return {
        "version": VERSION,
        "chief": nodes[0].address if nodes else None,
        "num_gpus": sum(len(node.gpus) for node in nodes),
        "num_cpus": sum(len(node.cpus) for node in nodes),
        "nodes": [_node_json(node) for node in nodes],
        "measurements": [asdict(each) for each in measurements],
        "slow_nodes": dict(slow),
    }


def _node_json(node: NodeSpec) -> dict[str, Any]:
    ssh = node.ssh or SSHConfig()
    plain = ("name", "address", "host", "pool", "slots", "devices_known", "instance_type", "zone")
    return {
        **{key: getattr(node, key) for key in plain},
        "gpus": list(node.gpus),
        "cpus": list(node.cpus),
        "ssh": {
            "user": ssh.username or None,
            "port": ssh.port,
            "key_file": ssh.key_file or None,
            "group": node.ssh_group,
        },
        "switches": list(node.switches),
        "network": asdict(node.efa or node.network),
        "gpu_links": [
            {"gpus": [a, b], **asdict(node.gpu_links.between(a, b))}
            for a, b in combinations(node.gpus, 2)
        ],
    }


def as_autodist(nodes: Sequence[NodeSpec], key_file: str | None) -> str:
    groups: dict[str, dict[str, Any]] = {}
    entries = []
    for node in nodes:
        entry: dict[str, Any] = {"address": node.address}
        entry |= {"gpus": list(node.gpus)} if node.gpus else {"cpus": list(node.cpus)}
        if node is nodes[0]:
            entry["chief"] = True
        if node.network != UNKNOWN_NETWORK:
            entry["network_bandwidth"] = (node.efa or node.network).gbps
        # A group has one port, so a pool whose nodes differ in that needs several.
        settings = _group(node.ssh or SSHConfig(), key_file)
        name = node.ssh_group or "default"
        while groups.setdefault(name, settings) != settings:
            name = f"{name}-{node.name}"
        entries.append(entry | {"ssh_config": name})
    keyless = any("key_file" not in group for group in groups.values())
    advice = "# AutoDist needs a `key_file` in each SSH group: an RSA key's path on the chief.\n"
    document = {"nodes": entries, "ssh": groups}
    return advice * keyless + yaml.safe_dump(document, sort_keys=False, default_flow_style=None)


def _group(ssh: SSHConfig, key_file: str | None) -> dict[str, Any]:
    settings = {
        "username": ssh.username,
        "port": ssh.port,
        "key_file": key_file or ssh.key_file,
        "python_venv": ssh.python_venv,
        "shared_envs": dict(ssh.env),
    }
    return {key: value for key, value in settings.items() if value}
