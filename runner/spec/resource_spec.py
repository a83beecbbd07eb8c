"""`ResourceSpec`, the graph of a cluster's devices and links, under AutoDist's names."""

import math
import os
import re
from collections.abc import ItemsView, Sequence
from dataclasses import replace
from enum import Enum
from typing import Any, Self

from infra.model.errors import BadInput, suggest
from runner.domain.hardware import Bandwidth, NodeSpec, SSHConfig
from runner.formats.hostfile import read_hosts
from runner.progress import Progress
from runner.spec import render
from runner.spec.measurements import Measurement, slow_nodes
from runner.spec.nodes import from_host


class DeviceType(Enum):
    """Whether a device is a CPU or a GPU."""

    CPU = 0
    GPU = 1


class Connectivity(Enum):
    """The kind of link between two devices. The values are no ranking of speed."""

    ETHERNET = 0
    CPU_TO_GPU = 1
    GPU_TO_GPU_LOCAL = 2
    GPU_TO_GPU_REMOTE = 3
    SAME = 4


class DeviceSpec:
    """A CPU or GPU, named as in `10.0.0.1:GPU:3`. Two are equal when their names are."""

    def __init__(
        self,
        host_address: str,
        host_device: "DeviceSpec | None" = None,
        device_type: DeviceType = DeviceType.CPU,
        device_index: int = 0,
    ) -> None:
        self.host_address = host_address
        self.device_type = device_type
        self.device_index = device_index
        is_gpu = device_type is DeviceType.GPU
        self.host_device: DeviceSpec = (host_device or DeviceSpec(host_address)) if is_gpu else self

    def name_string(self) -> str:
        return f"{self.host_address}:{self.device_type.name}:{self.device_index}"

    @classmethod
    def from_string(cls, name_string: str) -> Self:
        if not (match := re.fullmatch(r"(\S+):(CPU|GPU):([0-9]{1,9})", name_string, re.I)):
            raise BadInput(
                f"{name_string[:80]!r} is not a device's name.",
                "Write it like 10.0.0.1:GPU:0 or 10.0.0.1:CPU:0.",
            )
        return cls(match[1], None, DeviceType[match[2].upper()], int(match[3]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceSpec) and self.name_string() == other.name_string()

    def __hash__(self) -> int:
        return hash(self.name_string())

    def __str__(self) -> str:
        return self.name_string()

    def __repr__(self) -> str:
        return f"<DeviceSpec: {self}>"


Device = DeviceSpec | str
"""A device, its name, or a node's name or address, which stands for its CPU 0."""


class ResourceSpec:
    """A cluster's devices and links. It has AutoDist's properties, in AutoDist's shapes."""

    def __init__(self, resource_file: str | os.PathLike[str] | None = None) -> None:
        """Reads whatever `--hosts` takes, and connects to nothing."""
        hosts = read_hosts(resource_file, Progress().note) if resource_file else []
        self._fill([from_host(host) for host in hosts], ())

    @classmethod
    def of(cls, nodes: Sequence[NodeSpec], measurements: Sequence[Measurement] = ()) -> Self:
        """Builds a spec from its nodes, the first of which is chief."""
        spec = cls()
        spec._fill(nodes, measurements)
        return spec

    def _fill(self, nodes: Sequence[NodeSpec], measurements: Sequence[Measurement]) -> None:
        self._nodes = {node.host: node for node in nodes}
        self._hosts = {node.name: node.host for node in nodes} | {n.host: n.host for n in nodes}
        self._measured = {(each.sender, each.receiver): each for each in measurements}
        devices = (
            DeviceSpec(node.host, None, kind, index)
            for node in nodes
            for kind, indices in ((DeviceType.CPU, node.cpus), (DeviceType.GPU, node.gpus))
            for index in indices
        )
        self._devices = {device.name_string(): device for device in devices}

    @property
    def chief(self) -> str | None:
        return next(iter(self._nodes), None)

    @property
    def nodes(self) -> set[str]:
        return set(self._nodes)

    @property
    def node_specs(self) -> list[NodeSpec]:
        """The nodes in the cluster's order, with the chief first."""
        return list(self._nodes.values())

    @property
    def devices(self) -> ItemsView[str, DeviceSpec]:
        return self._devices.items()

    @property
    def cpu_devices(self) -> ItemsView[str, DeviceSpec]:
        return {k: v for k, v in self.devices if v.device_type is DeviceType.CPU}.items()

    @property
    def gpu_devices(self) -> ItemsView[str, DeviceSpec]:
        return {k: v for k, v in self.devices if v.device_type is DeviceType.GPU}.items()

    @property
    def cpu_only_devices(self) -> ItemsView[str, DeviceSpec]:
        return {k: v for k, v in self.devices if not self._nodes[v.host_address].gpus}.items()

    @property
    def num_cpus(self) -> int:
        return len(self.cpu_devices)

    @property
    def num_gpus(self) -> int:
        return len(self.gpu_devices)

    @property
    def node_cpu_devices(self) -> dict[str, list[str]]:
        return _by_node(self.cpu_devices)

    @property
    def node_gpu_devices(self) -> dict[str, list[str]]:
        return _by_node(self.gpu_devices)

    @property
    def ssh_config_map(self) -> dict[str, SSHConfig | None]:
        return {host: node.ssh for host, node in self._nodes.items()}

    @property
    def ssh_group(self) -> dict[str, str | None]:
        return {host: node.ssh_group for host, node in self._nodes.items()}

    @property
    def network_bandwidth(self) -> dict[str, float]:
        """Each node's nominal Gbit/s."""
        return {host: (node.efa or node.network).gbps for host, node in self._nodes.items()}

    @property
    def measurements(self) -> list[Measurement]:
        return list(self._measured.values())

    @property
    def slow_nodes(self) -> dict[str, str]:
        """Node → how it measured worse than its like."""
        nominal = {host: node.network.gbps for host, node in self._nodes.items()}
        return slow_nodes(self.measurements, nominal)

    def connectivity(self, a: Device, b: Device) -> Connectivity:
        """The kind of link. Two CPUs of one node share its memory, so they count as the same."""
        a, b = self._device(a), self._device(b)
        gpus = [a.device_type, b.device_type].count(DeviceType.GPU)
        if a.host_address != b.host_address:
            return Connectivity.GPU_TO_GPU_REMOTE if gpus == 2 else Connectivity.ETHERNET
        if a == b or gpus == 0:
            return Connectivity.SAME
        return Connectivity.GPU_TO_GPU_LOCAL if gpus == 2 else Connectivity.CPU_TO_GPU

    def bandwidth(self, a: Device, b: Device) -> Bandwidth:
        """The speed from `a` to `b`. Between nodes, one pair gets all that the two nodes have."""
        a, b = self._device(a), self._device(b)
        kind = self.connectivity(a, b)
        here, there = self._nodes[a.host_address], self._nodes[b.host_address]
        if kind is Connectivity.SAME:
            return Bandwidth(math.inf, "the same memory")
        if kind is Connectivity.GPU_TO_GPU_LOCAL:
            return here.gpu_links.between(a.device_index, b.device_index)
        if kind is Connectivity.CPU_TO_GPU:
            return here.gpu_links.to_cpu((a if a.device_type is DeviceType.GPU else b).device_index)
        # EFA does not leave a zone. Where GPUs have it, what TCP reached says nothing of them.
        efas = [here.efa, there.efa] if here.efa and there.efa and here.zone == there.zone else []
        measured = self._measured.get((here.host, there.host))
        if measured and measured.gbps and not (efas and kind is Connectivity.GPU_TO_GPU_REMOTE):
            return Bandwidth(measured.gbps, "TCP", "measured")
        slower = min(efas or [here.network, there.network], key=float)
        if hops := self.switches_between(a, b):
            return replace(slower, source=f"{slower.source}; switches on the way: {hops}")
        return slower

    def latency_ms(self, a: Device, b: Device) -> float | None:
        """The measured round trip between their nodes. There is no nominal figure."""
        measured = self._measured.get((self._device(a).host_address, self._device(b).host_address))
        return measured.latency_ms if measured else None

    def switches_between(self, a: Device, b: Device) -> int | None:
        """Counts the switches on the way: 0 within a node, and None where EC2 does not say."""
        here, there = (self._nodes[self._device(each).host_address] for each in (a, b))
        if here is there:
            return 0
        if not here.switches or not there.switches:
            return None
        return len(set(here.switches) ^ set(there.switches)) + 1

    def to_json(self) -> dict[str, Any]:
        return render.as_json(self.node_specs, self.measurements, self.slow_nodes)

    def to_autodist(self, key_file: str | None = None) -> str:
        """A `resource_spec.yml`. `key_file` is where the chief will find the SSH key."""
        return render.as_autodist(self.node_specs, key_file)

    def _device(self, given: Device) -> DeviceSpec:
        name = str(given)
        device = DeviceSpec(name) if name in self._hosts else DeviceSpec.from_string(name)
        host = self._hosts.get(device.host_address, device.host_address)
        key = DeviceSpec(host, None, device.device_type, device.device_index).name_string()
        if key not in self._devices:
            raise BadInput(f"The cluster has no device {name}.", suggest(name, self._devices))
        return self._devices[key]

    def __repr__(self) -> str:
        return f"<ResourceSpec: {len(self._nodes)} nodes, {self.num_gpus} GPUs>"


def _by_node(devices: ItemsView[str, DeviceSpec]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name, device in devices:
        names.setdefault(device.host_address, []).append(name)
    return names
