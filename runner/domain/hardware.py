"""A node's hardware and the nominal speeds of its links, as plain data."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class SSHConfig:
    """How to log in to a node, as a resource spec states it."""

    username: str = ""
    port: int = 22
    python_venv: str = ""
    """A shell command, such as `source ~/venv/bin/activate`."""
    key_file: str = ""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Bandwidth:
    """The speed of a link, and where the figure comes from."""

    gbps: float
    """Gigabits per second, in one direction."""
    source: str
    """Where the figure comes from, in words."""
    basis: Literal["nominal", "measured"] = "nominal"

    def __float__(self) -> float:
        return float(self.gbps)

    def __str__(self) -> str:
        return f"{self.gbps:,.4g} Gbit/s ({self.basis}: {self.source})"


# Gbit/s of one lane, after line coding.
_PCIE_LANE = {1: 2.0, 2: 4.0, 3: 7.877, 4: 15.754, 5: 31.508, 6: 60.5}

_USUAL_NVLINK_GBPS = 200.0


def pcie(generation: int, lanes: int, source: str) -> Bandwidth:
    return Bandwidth(round(_PCIE_LANE[generation] * lanes), f"PCIe {generation} x{lanes}, {source}")


@dataclass(frozen=True)
class GpuLinks:
    """The links inside one node: from each GPU to the CPU, and between GPUs."""

    usual_bus: Bandwidth = field(default_factory=lambda: pcie(3, 16, "assumed"))
    usual_peer: Bandwidth | None = None
    buses: Mapping[int, Bandwidth] = field(default_factory=dict)
    paths: Mapping[tuple[int, int], str] = field(default_factory=dict)
    """As `nvidia-smi topo` writes them: `NV12`, `PIX`, `SYS`."""
    nvlink_gbps: Mapping[int, float] = field(default_factory=dict)
    """Of one link of each GPU."""

    def to_cpu(self, gpu: int) -> Bandwidth:
        return self.buses.get(gpu, self.usual_bus)

    def between(self, a: int, b: int) -> Bandwidth:
        path = self.paths.get((a, b))
        if path and (bonded := re.fullmatch(r"NV(\d+)", path)):
            each = min(self.nvlink_gbps.get(gpu, _USUAL_NVLINK_GBPS) for gpu in (a, b))
            return Bandwidth(round(int(bonded[1]) * each), f"{path}, from nvidia-smi")
        if not path and self.usual_peer:
            return self.usual_peer
        bus = min(self.to_cpu(a), self.to_cpu(b), key=float)
        return Bandwidth(bus.gbps, f"{path} over {bus.source}") if path else bus


UNKNOWN_NETWORK = Bandwidth(1, "AutoDist's default, for want of a figure")


@dataclass(frozen=True)
class NodeSpec:
    """One node of a resource spec: its devices, its login and its network."""

    name: str
    address: str
    host: str
    """What its devices are named after: its address, or its name where nodes share one."""
    pool: str = "hosts"
    slots: int | None = None
    gpus: tuple[int, ...] = ()
    cpus: tuple[int, ...] = (0,)
    devices_known: bool = True
    """False for a hostfile's node that has not been probed."""
    ssh_group: str | None = None
    ssh: SSHConfig | None = None
    network: Bandwidth = UNKNOWN_NETWORK
    efa: Bandwidth | None = None
    instance_type: str | None = None
    zone: str | None = None
    switches: tuple[str, ...] = ()
    gpu_links: GpuLinks = field(default_factory=GpuLinks)
