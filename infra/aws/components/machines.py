"""Launch templates and Auto Scaling groups, as both pools and the gateway use them."""

import base64
from dataclasses import dataclass
from typing import Any

import pulumi
import pulumi_aws as aws

from infra.aws import schedules, user_data
from infra.aws.components.base import Component, StackContext
from infra.aws.components.deadline import Deadline
from infra.aws.components.firewall import Firewall
from infra.aws.components.network import Network
from infra.aws.components.parameters import IdleSettings, SshKey
from infra.aws.components.role import NodeRole
from infra.model.names import TAG_APPLIED_NODES
from infra.model.outputs import TAG_POOL, TAG_ROLE
from infra.model.plan import GroupPlan, MachinePlan

# New machines get the newest template, and nothing that refers to it changes when it does.
LATEST = "$Latest"


@dataclass(frozen=True)
class SharedResources:
    """The components that must be complete before a machine boots, and outlast it in a destroy."""

    network: Network
    firewall: Firewall
    role: NodeRole
    key: SshKey
    deadline: Deadline
    idle: IdleSettings

    @property
    def resources(self) -> list[pulumi.Resource]:
        return [self.network, self.firewall, self.role, self.key, self.idle]


class MachineComponent(Component):
    """The base of a pool's nodes, and of the gateway, for which `pool` is None."""

    def __init__(
        self,
        type_token: str,
        name: str,
        context: StackContext,
        shared: SharedResources,
        pool: str | None,
        machine: MachinePlan,
        opts: pulumi.ResourceOptions,
    ) -> None:
        super().__init__(type_token, name, opts)
        self._context, self._shared = context, shared
        self._pool, self._machine = pool, machine
        role = {TAG_ROLE: "node", TAG_POOL: pool} if pool else {TAG_ROLE: "gateway"}
        self._tags = context.tags(pool or "gateway", role)

    def _template(
        self, name: str, in_aws: str, is_spot: bool = False, **settings: Any
    ) -> aws.ec2.LaunchTemplate:
        context, machine, key = self._context, self._machine, self._shared.key
        script = user_data.render(
            context.config, context.plan, self._pool, machine.ssh_user, key.public_key
        )
        tagged = ["instance", "volume", "network-interface"] + ["spot-instances-request"] * is_spot
        disk = aws.ec2.LaunchTemplateBlockDeviceMappingEbsArgs(
            volume_size=machine.disk.gb,
            volume_type=machine.disk.type,
            iops=machine.disk.iops,
            throughput=machine.disk.throughput,
            encrypted="true",
            delete_on_termination="true",
        )
        root: Any = {"device_name": machine.image.root_device, "ebs": disk}
        return aws.ec2.LaunchTemplate(
            name,
            name=in_aws,
            image_id=machine.image.id,
            instance_type=machine.instance_type,
            key_name=key.key_name,
            iam_instance_profile={"name": self._shared.role.profile_of(self._pool)},
            user_data=base64.b64encode(script).decode(),
            update_default_version=True,
            instance_initiated_shutdown_behavior="terminate",
            # Two hops reach containers on a bridge as well as those on the host's network.
            metadata_options={
                "http_endpoint": "enabled",
                "http_tokens": "required",
                "http_put_response_hop_limit": 2,
            },
            block_device_mappings=[root],
            network_interfaces=self._interfaces(),
            tag_specifications=[{"resource_type": kind, "tags": self._tags} for kind in tagged],
            tags=self._tags,
            opts=self.child(),
            **settings,
        )

    def _interfaces(self) -> list[aws.ec2.LaunchTemplateNetworkInterfaceArgs]:
        machine, firewall = self._machine, self._shared.firewall
        alone = len(machine.interfaces) == 1  # with several, EC2 refuses the setting itself
        return [
            aws.ec2.LaunchTemplateNetworkInterfaceArgs(
                network_card_index=interface.card,
                device_index=interface.device,
                interface_type=None if interface.type == "interface" else interface.type,
                security_groups=firewall.node_groups if self._pool else firewall.gateway_groups,
                associate_public_ip_address=str(machine.public_ip).lower() if alone else None,
                delete_on_termination="true",
            )
            for interface in machine.interfaces
        ]

    def _subnet_ids(self) -> list[pulumi.Input[str]]:
        return [self._shared.network.subnet_id(each) for each in self._machine.subnets]

    def _group(
        self, name: str, plan: GroupPlan, template: aws.ec2.LaunchTemplate, **settings: Any
    ) -> aws.autoscaling.Group:
        label = plan.name.removeprefix(f"{self._context.names.prefix}-")
        armed = self._shared.deadline.arm(f"group-{label}", schedules.delete_group(plan.name))
        tags: list[aws.autoscaling.GroupTagArgsDict] = [
            {"key": key, "value": value, "propagate_at_launch": True}
            for key, value in sorted(self._tags.items())
        ]
        if self._pool:
            nodes = str(self._context.config.pools[self._pool].nodes)
            tags.append({"key": TAG_APPLIED_NODES, "value": nodes, "propagate_at_launch": False})
        return aws.autoscaling.Group(
            name,
            name=plan.name,
            min_size=plan.min_size,
            max_size=plan.max_size,
            desired_capacity=plan.size,
            vpc_zone_identifiers=self._subnet_ids(),
            launch_template={"id": template.id, "version": LATEST},
            # Rebalancing ends healthy nodes.
            suspended_processes=["AZRebalance"],
            capacity_rebalance=False,
            # The runner waits instead: it can say why capacity is missing, and give it back.
            wait_for_capacity_timeout="0",
            force_delete=True,
            tags=tags,
            opts=self.child(
                depends_on=[*self._shared.resources, *armed],
                ignore_changes=[] if plan.resize else ["desiredCapacity"],
                delete_before_replace=True,
                # Large GPU machines can take over ten minutes to terminate.
                custom_timeouts=pulumi.CustomTimeouts(delete="40m"),
            ),
            **settings,
        )


class Gateway(MachineComponent):
    """The jump host. As a group of one, it is replaced if it dies and armed before it exists."""

    def __init__(
        self,
        name: str,
        context: StackContext,
        shared: SharedResources,
        machine: MachinePlan,
        opts: pulumi.ResourceOptions,
    ) -> None:
        super().__init__("muster:aws:Gateway", name, context, shared, None, machine, opts)
        in_aws = context.names.gateway
        plan = GroupPlan(
            name=in_aws, market="on-demand", min_size=0, max_size=1, size=1, resize=True
        )
        self._group(name, plan, self._template(name, in_aws))
        self.register_outputs({})
