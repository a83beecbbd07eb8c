"""A node, as the runner knows it."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

NodeState = Literal["pending", "running", "leaving"]


@dataclass(frozen=True)
class Node:
    """One machine of a cluster, whichever backend found it."""

    name: str
    """Its identity. Addresses are shared and reused, so nothing is keyed by them."""
    pool: str
    address: str
    """Where the other nodes reach it."""
    state: NodeState = "running"
    slots: int | None = None
    """None until the machine has been asked."""
    cpus: int | None = None
    """Hardware threads, where the machine's type tells."""
    accelerator: Literal["nvidia", "neuron"] | None = None
    accelerators: int = 0
    gpus: tuple[int, ...] | None = None
    """The only GPUs that jobs may use, where the user listed them. Empty means none."""
    efa_interfaces: int = 0
    switches: tuple[str, ...] = ()
    """The network switches above it, from the top down, where they are known."""
    activate: str | None = None
    """Bash that its owner wants run before every command."""
    ssh_host: str = ""
    """Where we reach it: an address, or a name in the user's SSH config."""
    ssh_port: int | None = None
    ssh_user: str | None = None
    alias: str | None = None
    """What stands for it in a hostfile, where its address would not tell it from the others."""
    instance_id: str | None = None
    instance_type: str | None = None
    image_id: str | None = None
    zone: str | None = None
    spot: bool = False
    group: str | None = None
    launched: datetime | None = None
    outdated: bool = False
    """It runs another image or type than the stack now asks for."""

    @property
    def hostname(self) -> str:
        return self.alias or self.address

    def with_slots(self, slots: int | None) -> "Node":
        return replace(self, slots=slots)

    def __str__(self) -> str:
        return self.name
