"""What a cluster's things are called in AWS. Every name follows from the creation id.

Stack names appear only in tags and a digest, so letter case and length never matter. A repeated
`pulumi up` that lost track of a group fails on its name, instead of paying for a second one.
"""

import hashlib
import secrets
from dataclasses import dataclass

TAG_APPLIED_NODES = "muster:nodes"  # on a group: the `nodes` that was last applied to it
_ALPHABET = "abcdefghijkmnpqrstuvwxyz23456789"


def new_creation_id() -> str:
    return "".join(secrets.choice(_ALPHABET) for _ in range(10))


def identity_path(project: str, stack: str) -> str:
    """The SSM folder with one parameter, named by creation id, per stack of this name."""
    return f"/muster/stacks/{hashlib.sha256(f'{project}/{stack}'.encode()).hexdigest()[:24]}"


@dataclass(frozen=True)
class Names:
    creation_id: str

    @property
    def prefix(self) -> str:
        """Begins every name, and is the whole name of the key pair and the schedule group."""
        return f"muster-{self.creation_id}"

    def group(self, pool: str, market: str) -> str:
        """A pool's Auto Scaling group, and its launch template."""
        return f"{self.prefix}-{pool}.{market}"

    def placement_group(self, pool: str) -> str:
        return f"{self.prefix}-{pool}"

    @property
    def gateway(self) -> str:
        return f"{self.prefix}-gateway"

    @property
    def node_role(self) -> str:
        """Also its instance profile."""
        return f"{self.prefix}-node"

    @property
    def controller_role(self) -> str:
        """Of the gateway, or else of the head pool. Also its instance profile."""
        return f"{self.prefix}-controller"

    @property
    def scheduler_role(self) -> str:
        return f"{self.prefix}-scheduler"

    @property
    def parameters(self) -> str:
        return f"/muster/{self.creation_id}"

    @property
    def deadline_parameter(self) -> str:
        return f"{self.parameters}/deadline"

    @property
    def key_parameter(self) -> str:
        return f"{self.parameters}/ssh-key"

    @property
    def output_parameter(self) -> str:
        return f"{self.parameters}/cluster"

    def idle_parameter(self, pool: str) -> str:
        return f"{self.parameters}/idle/{pool}"

    @property
    def held_path(self) -> str:
        return f"{self.parameters}/held"

    @property
    def held_stack_parameter(self) -> str:
        return f"{self.held_path}/stack"

    def held_pool_parameter(self, pool: str) -> str:
        return f"{self.held_path}/pools/{pool}"
