"""The component for one pool of nodes."""

from typing import Any

import pulumi
import pulumi_aws as aws

from infra.aws import schedules
from infra.aws.account import AWS_ERRORS, error_code
from infra.aws.components.base import StackContext
from infra.aws.components.machines import LATEST, MachineComponent, SharedResources
from infra.aws.state import fleet_errors
from infra.model.pinned import Purchase
from infra.model.plan import GroupPlan

_CPU_METRIC = "ASGAverageCPUUtilization"
# An instant fleet cannot be modified, and the provider reads some of these back differently, so
# a difference would replace running nodes. A new request is a resource with a new name instead.
_FLEET_REQUEST = [
    "launchTemplateConfigs",
    "onDemandOptions",
    "spotOptions",
    "targetCapacitySpecification",
]


class NodePool(MachineComponent):
    """A pool's nodes: an Auto Scaling group per market, or one instant fleet."""

    def __init__(
        self,
        name: str,
        context: StackContext,
        shared: SharedResources,
        pool: str,
        opts: pulumi.ResourceOptions,
    ) -> None:
        self._plan, self._config = context.plan.pools[pool], context.config.pools[pool]
        super().__init__("muster:aws:Pool", name, context, shared, pool, self._plan, opts)
        self._placement_group: pulumi.Input[str] | None = self._plan.placement_group
        if self._plan.makes_placement_group:
            self._placement_group = aws.ec2.PlacementGroup(
                name,
                name=self._plan.placement_group,
                strategy="cluster",
                tags=self._tags,
                opts=self.child(),
            ).name
        self.group_names = [self._scaling_group(name, group) for group in self._plan.groups]
        self.fleet_id = self._fleet(name, pool) if self._plan.provision == "fleet" else None
        self.register_outputs({})

    def _launch_settings(self, market: Purchase) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        if self._placement_group is not None:
            settings["placement"] = {"group_name": self._placement_group}
        if self._config.reservation:
            target = {"capacity_reservation_id": self._config.reservation}
            settings["capacity_reservation_specification"] = {"capacity_reservation_target": target}
        if market == "capacity-block":
            settings["instance_market_options"] = {"market_type": market}
        return settings

    def _max_price(self) -> str | None:
        return f"{self._config.max_price:f}" if self._config.max_price else None

    def _scaling_group(self, pool_name: str, plan: GroupPlan) -> pulumi.Output[str]:
        name, config = f"{pool_name}.{plan.market}", self._config
        settings = self._launch_settings(plan.market)
        if plan.market == "spot":
            options = {"spot_instance_type": "one-time", "max_price": self._max_price()}
            settings["instance_market_options"] = {"market_type": "spot", "spot_options": options}
        group = self._group(
            name,
            plan,
            self._template(name, plan.name, is_spot=plan.market == "spot", **settings),
            target_group_arns=config.target_group_arns,
            health_check_type=config.health_check or "EC2",
            health_check_grace_period=300,
        )
        if config.scale_on_cpu:
            aws.autoscaling.Policy(
                name,
                name="cpu",
                autoscaling_group_name=group.name,
                policy_type="TargetTrackingScaling",
                target_tracking_configuration={
                    "predefined_metric_specification": {"predefined_metric_type": _CPU_METRIC},
                    "target_value": config.scale_on_cpu,
                },
                opts=self.child(),
            )
        if plan.resize and not pulumi.runtime.is_dry_run():
            return group.name.apply(lambda _: self._set_size(plan))
        return group.name

    def _set_size(self, plan: GroupPlan) -> str:
        """The provider sends a size only if it differs from the state's, which may be stale."""
        try:
            self._context.account.client("autoscaling").set_desired_capacity(
                AutoScalingGroupName=plan.name, DesiredCapacity=plan.size
            )
        except AWS_ERRORS as error:
            pulumi.log.warn(
                f"Could not confirm that {plan.name} is set to {plan.size} ({error_code(error)}). "
                "Check with `python -m runner status`."
            )
        return plan.name

    def _fleet(self, name: str, pool: str) -> pulumi.Output[str]:
        plan, deadline = self._plan, self._shared.deadline
        market, in_aws = plan.choice.market, self._context.names.group(pool, "fleet")
        template = self._template(f"{name}.fleet", in_aws, **self._launch_settings(market))
        all_or_none: dict[str, Any] = {
            "min_target_capacity": plan.nodes,
            "single_availability_zone": True,
            "single_instance_type": True,
        }
        options: dict[str, Any] = {"on_demand_options": all_or_none}
        if market == "spot":
            strategy = {"allocation_strategy": "price-capacity-optimized"}
            options = {"spot_options": all_or_none | strategy}
        override = aws.ec2.FleetLaunchTemplateConfigOverrideArgs(
            instance_type=plan.instance_type,
            subnet_id=self._subnet_ids()[0],
            max_price=self._max_price() if market == "spot" else None,
        )
        latest = {"launch_template_id": template.id, "version": LATEST}
        launch: Any = {"launch_template_specification": latest, "overrides": [override]}
        fleet = aws.ec2.Fleet(
            f"{name}.request-{plan.pinned.fleet_request}",
            type="instant",
            terminate_instances=True,
            launch_template_configs=[launch],
            target_capacity_specification=aws.ec2.FleetTargetCapacitySpecificationArgs(
                default_target_capacity_type=market, total_target_capacity=plan.nodes
            ),
            tags=self._tags,
            opts=self.child(
                depends_on=[*self._shared.resources, *deadline.prerequisites],
                ignore_changes=_FLEET_REQUEST,
                custom_timeouts=pulumi.CustomTimeouts(delete="40m"),
            ),
            **options,
        )
        deadline.arm(f"fleet-{pool}", fleet.id.apply(schedules.delete_fleet))
        return fleet.id.apply(self._report_if_empty)

    def _report_if_empty(self, fleet_id: str) -> str:
        """To the provider, a fleet that got nothing is a success."""
        try:
            reasons = fleet_errors(self._context.account, fleet_id)
        except AWS_ERRORS:
            return fleet_id
        if reasons:
            pulumi.log.warn(
                f"Pool '{self._pool}' got no nodes. {' '.join(reasons)}\n"
                "Run `python -m runner up` to try other zones, types and markets."
            )
        return fleet_id
