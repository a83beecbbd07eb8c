"""Security groups: nodes reach each other freely, and only SSH comes in from outside."""

from typing import Any

import pulumi
import pulumi_aws as aws

from infra.aws.components.base import Component, StackContext
from infra.aws.components.network import EVERYWHERE

_IN, _OUT = aws.vpc.SecurityGroupIngressRule, aws.vpc.SecurityGroupEgressRule


class Firewall(Component):
    """The security groups of the nodes, the gateway and guests, with their rules."""

    def __init__(
        self,
        name: str,
        context: StackContext,
        vpc_id: pulumi.Input[str],
        opts: pulumi.ResourceOptions,
    ) -> None:
        super().__init__("muster:aws:Firewall", name, opts)
        self._label, self._context, self._vpc_id = name, context, vpc_id
        gateway = self._group("gateway", "Muster gateway") if context.plan.gateway else None
        # A rule of the nodes' group, recorded or not, blocks the deletion of the gateway's.
        nodes = self._group("nodes", "Muster nodes", after=gateway).id
        self._rule(_OUT, "nodes-out", "out", nodes, cidr_ipv4=EVERYWHERE, ip_protocol="-1")
        # EFA traffic matches only rules that name the group itself, in both directions.
        peers = {"referenced_security_group_id": nodes, "ip_protocol": "-1"}
        for direction in (_IN, _OUT):
            self._rule(direction, "peers", "peers", nodes, **peers)
        # Apart from the others, so that a guest's rule never duplicates one of Pulumi's.
        self.guest_group = self._group("guests", "SSH for a while, added by muster allow").id
        self.node_groups: list[pulumi.Input[str]] = [nodes]
        self.gateway_groups: list[pulumi.Input[str]] = []
        if gateway:
            side, entrance = "gateway", gateway.id
            self._rule(_OUT, "gateway-out", "out", entrance, cidr_ipv4=EVERYWHERE, ip_protocol="-1")
            self._admit_ssh("from-gateway", nodes, referenced_security_group_id=entrance)
            self.gateway_groups = [entrance, self.guest_group]
        else:
            side, entrance = "nodes", nodes
            self.node_groups.append(self.guest_group)
        self.node_groups += context.config.network.security_group_ids
        for cidr in context.plan.allow_from:
            self._admit_ssh(f"{side}-{cidr.replace('/', '-')}", entrance, cidr_ipv4=cidr)
        self.register_outputs({})

    def _group(
        self, label: str, description: str, after: pulumi.Resource | None = None
    ) -> aws.ec2.SecurityGroup:
        return aws.ec2.SecurityGroup(
            f"{self._label}-{label}",
            name=f"{self._context.names.prefix}-{label}",
            description=description,
            vpc_id=self._vpc_id,
            tags=self._context.tags(label),
            opts=self.child(depends_on=after),
        )

    def _admit_ssh(self, label: str, into: pulumi.Output[str], **source: Any) -> None:
        port = self._context.config.ssh.port
        ssh = {"ip_protocol": "tcp", "from_port": port, "to_port": port}
        self._rule(_IN, f"ssh-{label}", "ssh", into, **ssh, **source)

    def _rule(
        self, direction: Any, label: str, tag: str, group: pulumi.Output[str], **traffic: Any
    ) -> None:
        name, tags = f"{self._label}-{label}", self._context.tags(tag)
        direction(name, security_group_id=group, tags=tags, opts=self.child(), **traffic)
