"""The `cluster` output of an AWS stack."""

from infra.model.config import StackConfig
from infra.model.names import Names
from infra.model.outputs import AwsOutput, ClusterOutput, GroupOutput, PoolOutput
from infra.model.plan import Plan
from infra.model.record import Record


class ResourceIds(Record):
    """The ids of a stack's resources that are known only once AWS has created them."""

    vpc_id: str
    guest_security_group: str
    scheduler_role_arn: str
    fleet_ids: dict[str, str | None]


def describe(
    config: StackConfig, plan: Plan, profile: str | None, ids: ResourceIds
) -> ClusterOutput:
    names = Names(plan.creation_id)
    return ClusterOutput(
        backend="aws",
        project=plan.project,
        stack=plan.stack,
        creation_id=plan.creation_id,
        pools={name: _pool(name, config, plan, ids) for name in plan.pools},
        head=config.head,
        queues=config.queues,
        ssh_port=config.ssh.port,
        proxy_command=config.ssh.proxy_command,
        store=plan.store,
        job_defaults=config.job_defaults.given(),
        aws=AwsOutput(
            region=plan.region,
            account=plan.account,
            access=plan.access,
            gateway_user=plan.gateway.ssh_user if plan.gateway else None,
            deadline_parameter=names.deadline_parameter,
            profile=profile,
            vpc_id=ids.vpc_id,
            guest_security_group=ids.guest_security_group,
            schedule_group=names.prefix,
            scheduler_role_arn=ids.scheduler_role_arn,
        ),
    )


def _pool(name: str, config: StackConfig, plan: Plan, ids: ResourceIds) -> PoolOutput:
    pool, planned = config.pools[name], plan.pools[name]
    return PoolOutput(
        nodes=pool.nodes,
        min_nodes=pool.min_nodes,
        max_nodes=pool.maximum,
        slots=pool.slots,
        ssh_user=planned.ssh_user,
        idle_timeout=config.idle_timeout_of(name),
        hardware=planned.hardware,
        instance_types=pool.instance_type,
        image_id=planned.image.id,
        groups=[GroupOutput(name=group.name, market=group.market) for group in planned.groups],
        fleet_id=ids.fleet_ids.get(name),
        aws_scales_in=pool.scale_on_cpu is not None,
        instance_type=planned.instance_type,
        market=planned.choice.market,
        zones=sorted({subnet.zone for subnet in planned.subnets}),
    )
