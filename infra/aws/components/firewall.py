"""Security groups: nodes reach each other freely, and only SSH comes in from outside."""

import pulumi
import pulumi_aws as aws

from infra.aws.components.base import Component, Context
from infra.aws.components.network import EVERYWHERE


class Firewall(Component):
    def __init__(
        self, name: str, context: Context, vpc_id: pulumi.Input[str], opts: pulumi.ResourceOptions
    ) -> None:
        super().__init__("muster:aws:Firewall", name, opts)
        self._label, self._context, self._vpc_id = name, context, vpc_id
        gateway = self._group("gateway", "Muster gateway") if context.plan.gateway else None
        # A rule of the nodes' group, recorded or not, blocks the deletion of the gateway's.
        nodes = self._group("nodes", "Muster nodes", after=gateway).id
        self._open_outwards("nodes", nodes)
        # EFA traffic matches only rules that name the group itself, in both directions.
        for rule in (aws.vpc.SecurityGroupIngressRule, aws.vpc.SecurityGroupEgressRule):
            rule(
                f"{name}-peers",
                security_group_id=nodes,
                referenced_security_group_id=nodes,
                ip_protocol="-1",
                tags=context.tags("peers"),
                opts=self.child(),
            )
        # Apart from the others, so that a guest's rule never duplicates one of Pulumi's.
        self.guest_group = self._group("guests", "SSH for a while, added by muster allow").id
        self.node_groups: list[pulumi.Input[str]] = [nodes]
        self.gateway_groups: list[pulumi.Input[str]] = []
        if gateway:
            side, entrance = "gateway", gateway.id
            self._open_outwards(side, entrance)
            self._admit_ssh("from-gateway", nodes, group=entrance)
            self.gateway_groups = [entrance, self.guest_group]
        else:
            side, entrance = "nodes", nodes
            self.node_groups.append(self.guest_group)
        self.node_groups += context.config.network.security_group_ids
        for cidr in context.plan.allow_from:
            self._admit_ssh(f"{side}-{cidr.replace('/', '-')}", entrance, cidr=cidr)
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

    def _open_outwards(self, label: str, group: pulumi.Output[str]) -> None:
        aws.vpc.SecurityGroupEgressRule(
            f"{self._label}-{label}-out",
            security_group_id=group,
            cidr_ipv4=EVERYWHERE,
            ip_protocol="-1",
            tags=self._context.tags("out"),
            opts=self.child(),
        )

    def _admit_ssh(
        self,
        label: str,
        into: pulumi.Output[str],
        cidr: str | None = None,
        group: pulumi.Output[str] | None = None,
    ) -> None:
        port = self._context.config.ssh.port
        aws.vpc.SecurityGroupIngressRule(
            f"{self._label}-ssh-{label}",
            security_group_id=into,
            cidr_ipv4=cidr,
            referenced_security_group_id=group,
            ip_protocol="tcp",
            from_port=port,
            to_port=port,
            tags=self._context.tags("ssh"),
            opts=self.child(),
        )
