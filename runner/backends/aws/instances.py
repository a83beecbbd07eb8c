"""Turning EC2's descriptions of instances into nodes. Pure."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property, partial
from typing import Any

from infra.aws.state import tags_of
from infra.model.outputs import TAG_POOL, TAG_ROLE, ClusterOutput
from runner.domain.node import Node, NodeState

Instance = Mapping[str, Any]
GATEWAY = "gateway"
_STATES: dict[str, NodeState] = {"pending": "pending", "running": "running"}
_LISTED_WITHIN = timedelta(minutes=5)


@dataclass
class InstanceListing:
    """A stack's instances at one moment, indexed once, since every node's login looks in it."""

    output: ClusterOutput
    instances: Sequence[Instance]

    @cached_property
    def nodes(self) -> dict[str, Node]:
        return {node.name: node for node in nodes_of(self.output, self.instances)}

    @cached_property
    def gateway(self) -> Node | None:
        return gateway_of(self.output, self.instances)

    def updated(self, found: Sequence[Instance]) -> "InstanceListing":
        """EC2 may leave a new instance out of a listing, and lists an ended one for an hour."""
        listed, since = {each["InstanceId"] for each in found}, datetime.now(UTC) - _LISTED_WITHIN
        missed = [
            each
            for each in self.instances
            if each["InstanceId"] not in listed and each["LaunchTime"] > since
        ]
        return InstanceListing(self.output, [*found, *missed])


def why_ended(instances: Iterable[Instance]) -> str:
    """EC2's reasons, each once."""
    reasons = {each.get("StateReason", {}).get("Message", "") for each in instances}
    return " ".join(sorted(reasons)).strip()


def node_name(pool: str, instance_id: str) -> str:
    """Names a node by its instance alone, so that the name lasts while others come and go."""
    return f"{pool}-{instance_id[-10:]}"


def sample_node(output: ClusterOutput, pool: str, instance_type: str | None = None) -> Node:
    settings = output.pools[pool]
    instance_type = instance_type or settings.instance_types[0]
    hardware = settings.hardware.get(instance_type)
    node = Node(
        name=pool,
        pool=pool,
        address="",
        slots=settings.slots,
        ssh_port=output.ssh_port,
        ssh_user=settings.ssh_user,
        instance_type=instance_type,
        image_id=settings.image_id,
    )
    if hardware is None:  # a type that the stack no longer lists: the node will be asked
        return node
    return replace(
        node,
        slots=settings.slots or hardware.accelerators or hardware.cpus,
        cpus=hardware.vcpus,
        accelerator=hardware.accelerator,
        accelerators=hardware.accelerators,
        efa_interfaces=hardware.efa_interfaces,
    )


def nodes_of(output: ClusterOutput, instances: Iterable[Instance]) -> list[Node]:
    """One node per instance id: the head pool first, then by pool, then oldest first."""
    nodes, sample = [], cache(partial(sample_node, output))
    for instance in {each["InstanceId"]: each for each in instances}.values():
        tags = tags_of(instance)
        if tags.get(TAG_ROLE) == "node" and (pool := tags.get(TAG_POOL, "")) in output.pools:
            node = _located(sample(pool, instance["InstanceType"]), instance, output)
            settings = output.pools[pool]
            types = [settings.instance_type] if settings.instance_type else settings.instance_types
            current = node.image_id == settings.image_id and node.instance_type in types
            name = node_name(pool, instance["InstanceId"])
            nodes.append(replace(node, name=name, outdated=not current))
    return sorted(nodes, key=lambda n: (n.pool != output.head, n.pool, n.launched, n.instance_id))


def gateway_of(output: ClusterOutput, instances: Iterable[Instance]) -> Node | None:
    assert output.aws
    found = [each for each in instances if tags_of(each).get(TAG_ROLE) == GATEWAY]
    if not found:
        return None
    newest = max(found, key=lambda each: (each["State"]["Name"] in _STATES, each["LaunchTime"]))
    blank = Node(GATEWAY, GATEWAY, "", ssh_port=output.ssh_port, ssh_user=output.aws.gateway_user)
    return replace(_located(blank, newest, output), ssh_host=newest.get("PublicIpAddress", ""))


def _located(node: Node, instance: Instance, output: ClusterOutput) -> Node:
    assert output.aws
    address = instance.get("PrivateIpAddress", "")
    return replace(
        node,
        address=address,
        state=_STATES.get(instance["State"]["Name"], "leaving"),
        ssh_host=instance.get("PublicIpAddress", "") if output.aws.access == "public" else address,
        instance_id=instance["InstanceId"],
        instance_type=instance["InstanceType"],
        image_id=instance["ImageId"],
        zone=instance.get("Placement", {}).get("AvailabilityZone"),
        spot=instance.get("InstanceLifecycle") == "spot",
        group=tags_of(instance).get("aws:autoscaling:groupName"),
        launched=instance["LaunchTime"],
    )
