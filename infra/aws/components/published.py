"""The parameters that the stack's own machines read. Changing one replaces no machine."""

import pulumi
import pulumi_aws as aws

from infra.aws import published
from infra.aws.components.base import Component, Context
from infra.model.outputs import ClusterOutput


class IdleSettings(Component):
    def __init__(
        self, name: str, context: Context, opts: pulumi.ResourceOptions | None = None
    ) -> None:
        super().__init__("muster:aws:IdleSettings", name, opts)
        for pool in (pool for pool, planned in context.plan.pools.items() if planned.groups):
            aws.ssm.Parameter(
                f"{name}-{pool}",
                name=context.names.idle_parameter(pool),
                type="String",
                insecure_value=published.idle_settings(context.config, context.plan, pool),
                overwrite=True,
                tags=context.tags(f"idle-{pool}"),
                opts=self.child(),
            )
        self.register_outputs({})


class PublishedOutput(Component):
    """The `cluster` output, for the installed controller."""

    def __init__(
        self,
        name: str,
        context: Context,
        output: pulumi.Output[ClusterOutput],
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("muster:aws:PublishedOutput", name, opts)
        aws.ssm.Parameter(
            name,
            name=context.names.output_parameter,
            type="String",
            tier="Intelligent-Tiering",  # free up to 4 KB
            insecure_value=output.apply(published.encode),
            overwrite=True,
            tags=context.tags("output"),
            opts=self.child(),
        )
        self.register_outputs({})
