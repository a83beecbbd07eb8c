"""Devices and the kinds of link between them, under AutoDist's names where it has them."""

import re
from enum import Enum
from typing import Self

from infra.model.errors import BadInput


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
