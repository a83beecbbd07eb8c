"""The Pulumi program: config → plan → components → outputs."""

import pulumi

from infra.engine import refusals, stack_config
from infra.model.outputs import ClusterOutput


def run() -> None:
    config = stack_config()
    # Each backend is imported alone: `local` needs neither pulumi_aws nor boto3.
    if config.backend == "local":
        from infra.local.stack import build

        with refusals():
            export(*build(config, pulumi.get_project(), pulumi.get_stack()))
    else:
        from infra.aws.components.cluster import AwsCluster

        cluster = AwsCluster("muster", config)
        export(cluster.output, cluster.private_key)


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
