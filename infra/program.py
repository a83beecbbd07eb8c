"""The Pulumi program: config → plan → components → outputs."""

from typing import TYPE_CHECKING

import pulumi

from infra.bootstrap import mark
from infra.engine import pulumi_config, refusals, stack_config
from infra.model.config import StackConfig
from infra.model.outputs import ClusterOutput

if TYPE_CHECKING:
    from infra.local.provider import LocalNodesProvider


def run() -> None:
    export(*build("muster", stack_config()))


def build(
    name: str,
    config: StackConfig,
    opts: pulumi.ResourceOptions | None = None,
    local_provider: "type[LocalNodesProvider] | None" = None,
) -> tuple[pulumi.Output[ClusterOutput], pulumi.Output[str]]:
    """The `cluster` output, and the secret key that logs in to its nodes."""
    with refusals():
        branch = mark.in_config(pulumi_config())
    if branch:
        # A parent is made first and destroyed last, so a stack that failed halfway has it too.
        parent = pulumi.ComponentResource(mark.RESOURCE_TYPE, name, None, opts)
        parent.register_outputs({"mark": branch.text})
        opts = pulumi.ResourceOptions.merge(opts, pulumi.ResourceOptions(parent=parent))
        config = config.model_copy(update={"ttl": config.ttl or branch.ttl})
    # Each backend is imported alone: `local` needs neither pulumi_aws nor boto3.
    if config.backend == "local":
        from infra.local import provider, stack

        with refusals():
            return stack.build(config, opts, local_provider or provider.LocalNodesProvider)
    from infra.aws.components.cluster import AwsCluster

    cluster = AwsCluster(name, config, opts=opts)
    return cluster.output, cluster.private_key


def export(cluster: pulumi.Output[ClusterOutput], private_key: pulumi.Output[str]) -> None:
    """The outputs by which the runner finds a cluster."""
    pulumi.export("cluster", cluster.apply(lambda output: output.model_dump(mode="json")))
    pulumi.export("ssh_private_key", pulumi.Output.secret(private_key))
    pulumi.export("autoscaling_group_name", cluster.apply(main_group))
    pulumi.export("autoscaling_group_names", cluster.apply(group_names))


def group_names(cluster: ClusterOutput) -> dict[str, list[str]]:
    return {name: [group.name for group in pool.groups] for name, pool in cluster.pools.items()}


def main_group(cluster: ClusterOutput) -> str:
    """The first group of the first pool by name, workers before the head. Empty if none."""
    pools = sorted(cluster.pools, key=lambda name: (name == cluster.head, name))
    return next((group.name for name in pools for group in cluster.pools[name].groups), "")
