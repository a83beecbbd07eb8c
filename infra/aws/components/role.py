"""What nodes may do in AWS. An existing instance profile is only referred to."""

import json

import pulumi
import pulumi_aws as aws

from infra.aws import policies
from infra.aws.components.base import Component, Context


class NodeRole(Component):
    def __init__(
        self, name: str, context: Context, opts: pulumi.ResourceOptions | None = None
    ) -> None:
        super().__init__(name, opts)
        existing = context.config.iam.instance_profile
        self.profile_name: pulumi.Input[str] = (
            existing.rpartition("/")[2] if existing else self._make(name, context)
        )
        self.register_outputs({})

    def _make(self, name: str, context: Context) -> pulumi.Output[str]:
        in_aws, tags = f"{context.names.prefix}-node", context.tags("node")
        role = aws.iam.Role(
            name,
            name=in_aws,
            assume_role_policy=json.dumps(policies.trust("ec2.amazonaws.com")),
            tags=tags,
            opts=self.child(),
        )
        aws.iam.RolePolicy(
            name,
            name="muster",
            role=role.name,
            policy=json.dumps(policies.node_policy(context.config, context.plan)),
            opts=self.child(),
        )
        for arn in context.config.iam.policies:
            aws.iam.RolePolicyAttachment(
                f"{name}-{arn.partition('::')[2]}",
                role=role.name,
                policy_arn=arn,
                opts=self.child(),
            )
        return aws.iam.InstanceProfile(
            name, name=in_aws, role=role.name, tags=tags, opts=self.child()
        ).name
