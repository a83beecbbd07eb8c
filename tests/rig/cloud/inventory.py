"""What exists in an account, beyond what a new account has."""

from moto.s3.models import s3_backends


def ec2_ids(region):
    """Kind → ids, of everything in EC2."""
    ec2 = region.ec2
    return {
        "instance": [each.id for each in region.instances()],
        "volume": list(ec2.volumes),
        "network-interface": list(ec2.enis),
        "vpc": list(ec2.vpcs),
        "subnet": [key for zone in ec2.subnets.values() for key in zone],
        "internet-gateway": list(ec2.internet_gateways),
        "route-table": list(ec2.route_tables),
        "security-group": [key for vpc in ec2.groups.values() for key in vpc],
        "nat-gateway": [key for key, each in ec2.nat_gateways.items() if each.state != "deleted"],
        "elastic-ip": [each.allocation_id for each in ec2.addresses],
        "vpc-endpoint": [k for k, each in ec2.vpc_end_points.items() if each.state != "deleted"],
        "key-pair": [each.id for each in ec2.key_pairs.values()],
        "launch-template": list(ec2.launch_templates),
        "placement-group": [each["GroupId"] for each in region.placement_groups.values()],
        "fleet": [key for key, each in region.fleets.items() if each["FleetState"] != "deleted"],
    }


def regional(region):
    groups = region.scheduler.schedule_groups
    parameters = region.ssm._parameters.items()
    kinds = ec2_ids(region) | {
        "auto-scaling-group": list(region.groups),
        "schedule-group": list(groups),
        "schedule": [f"{key}/{name}" for key, group in groups.items() for name in group.schedules],
        "parameter": [name for name, found in parameters if found and not name.startswith("/aws/")],
    }
    return {f"{kind} {name}" for kind, names in kinds.items() for name in names}


def account_wide(region):
    iam = region.iam
    kinds = {
        "role": [role.name for role in iam.roles.values()],
        "instance-profile": list(iam.instance_profiles),
        "policy": [arn for arn in iam.managed_policies if ":aws:policy/" not in arn],
        "bucket": list(s3_backends[region.account]["aws"].buckets),
    }
    return {f"{kind} {name}" for kind, names in kinds.items() for name in names}
