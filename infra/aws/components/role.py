"""The IAM roles of a cluster's machines."""

import pulumi
import pulumi_aws as aws

from infra.aws import policies, published
from infra.aws.components.base import Component, StackContext


class NodeRole(Component):
    """The roles and instance profiles of nodes and gateway. An existing one is only referred to."""

    def __init__(self, name: str, context: StackContext, opts: pulumi.ResourceOptions) -> None:
        super().__init__("muster:aws:NodeRole", name, opts)
        self._context = context
        config, plan, names = context.config, context.plan, context.names
        self._profiles: dict[str | None, pulumi.Input[str]] = {}
        controller = f"{name}-controller", names.controller_role
        if existing := config.iam.instance_profile:
            self._profiles |= dict.fromkeys(plan.pools, existing.rpartition("/")[2])
        else:
            policy, added = policies.node_policy(config, plan), config.iam.policies
            ordinary = self._make(name, names.node_role, policy, added)
            self._profiles |= dict.fromkeys(plan.pools, ordinary)
            if head := published.controller_pool(config, plan):
                policy = policies.head_policy(config, plan)
                self._profiles[head] = self._make(*controller, policy, added)
        if plan.gateway:
            self._profiles[None] = self._make(*controller, policies.controller_policy(plan), [])
        self.register_outputs({})

    def profile_of(self, pool: str | None) -> pulumi.Input[str]:
        """`pool` is None for the gateway."""
        return self._profiles[pool]

    def _make(
        self, name: str, in_aws: str, policy: policies.Document, added: list[str]
    ) -> pulumi.Output[str]:
        tags = self._context.tags(in_aws.rpartition("-")[2])
        role, _ = self.role(name, in_aws, policies.trust("ec2.amazonaws.com"), policy, tags)
        for arn in added:
            aws.iam.RolePolicyAttachment(
                f"{name}-{arn.partition('::')[2]}",
                role=role.name,
                policy_arn=arn,
                opts=self.child(),
            )
        return aws.iam.InstanceProfile(
            name, name=in_aws, role=role.name, tags=tags, opts=self.child()
        ).name
