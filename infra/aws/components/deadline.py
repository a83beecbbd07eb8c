"""The deadline, which AWS keeps with no laptop or controller alive."""

import json

import pulumi
import pulumi_aws as aws

from infra.aws import policies, schedules
from infra.aws.components.base import Component, Context
from infra.model.pinned import format_deadline


class Deadline(Component):
    """The group and the role exist without a `ttl` too, since `allow` uses them."""

    def __init__(
        self, name: str, context: Context, opts: pulumi.ResourceOptions | None = None
    ) -> None:
        super().__init__("muster:aws:Deadline", name, opts)
        self._label, self._plan, names = name, context.plan, context.names
        tags = context.tags("deadline")
        role = aws.iam.Role(
            name,
            name=names.scheduler_role,
            assume_role_policy=json.dumps(
                policies.trust("scheduler.amazonaws.com", context.plan.account)
            ),
            force_detach_policies=True,  # as for the nodes' role
            tags=tags,
            opts=self.child(),
        )
        policy = aws.iam.RolePolicy(
            name,
            name="muster",
            role=role.name,
            policy=json.dumps(policies.scheduler_policy(context.plan)),
            opts=self.child(),
        )
        group = aws.scheduler.ScheduleGroup(name, name=names.prefix, tags=tags, opts=self.child())
        parameter = aws.ssm.Parameter(
            name,
            name=names.deadline_parameter,
            type="String",
            insecure_value=format_deadline(context.plan.deadline),
            overwrite=True,
            tags=tags,
            opts=self.child(),
        )
        self.role_arn, self.group_name = role.arn, group.name
        self.prerequisites: list[pulumi.Resource] = [policy, group, parameter]
        """For things that can be armed only once they have an id, to wait for."""
        self.register_outputs({})

    def arm(self, label: str, call: pulumi.Input[schedules.Call]) -> list[pulumi.Resource]:
        """Has `call` made from the deadline on. Returns what its target should depend on."""
        if self._plan.deadline is None:
            return self.prerequisites
        known: pulumi.Output[schedules.Call] = pulumi.Output.from_input(call)
        schedule = aws.scheduler.Schedule(
            f"{self._label}-{label}",
            name=f"{schedules.DEADLINE_PREFIX}{label}",
            group_name=self.group_name,
            schedule_expression=schedules.REPEAT,
            # Always the live value: with `ignore_changes`, an update would send the state's.
            start_date=format_deadline(self._plan.deadline),
            flexible_time_window={"mode": "OFF"},
            target={
                "arn": known.apply(lambda each: each.arn(self._plan.partition)),
                "role_arn": self.role_arn,
                "input": known.apply(lambda each: json.dumps(each.request)),
                "retry_policy": {"maximum_event_age_in_seconds": 300, "maximum_retry_attempts": 3},
            },
            opts=self.child(depends_on=self.prerequisites),
        )
        return [schedule]
