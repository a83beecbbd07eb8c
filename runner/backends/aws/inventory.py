"""Listing a stack's resources by asking AWS, and not Pulumi's state. It only reads."""

from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from infra.aws.account import Account, filters, unless_missing
from infra.aws.state import instances, read_parameter, tags_of
from infra.model.names import Names, identity_path
from infra.model.outputs import TAG_CLUSTER, TAG_PROJECT, TAG_STACK
from runner.domain.results import Resource

# Kind → the call that lists it, where its reply has them, and the field that deletion takes.
_TAGGED = {
    "auto-scaling-group": (
        "describe_auto_scaling_groups",
        "AutoScalingGroups",
        "AutoScalingGroupName",
    ),
    "instance": ("describe_instances", "Reservations", "InstanceId"),
    "nat-gateway": ("describe_nat_gateways", "NatGateways", "NatGatewayId"),
    "elastic-ip": ("describe_addresses", "Addresses", "AllocationId"),
    "vpc-endpoint": ("describe_vpc_endpoints", "VpcEndpoints", "VpcEndpointId"),
    "volume": ("describe_volumes", "Volumes", "VolumeId"),
    "network-interface": ("describe_network_interfaces", "NetworkInterfaces", "NetworkInterfaceId"),
    "launch-template": ("describe_launch_templates", "LaunchTemplates", "LaunchTemplateId"),
    "placement-group": ("describe_placement_groups", "PlacementGroups", "GroupName"),
    "key-pair": ("describe_key_pairs", "KeyPairs", "KeyName"),
    "security-group": ("describe_security_groups", "SecurityGroups", "GroupId"),
    "subnet": ("describe_subnets", "Subnets", "SubnetId"),
    "route-table": ("describe_route_tables", "RouteTables", "RouteTableId"),
    "internet-gateway": ("describe_internet_gateways", "InternetGateways", "InternetGatewayId"),
    "vpc": ("describe_vpcs", "Vpcs", "VpcId"),
}
_ENDED = ("terminated", "deleted", "failed")


def tagged(account: Account, kind: str, tags: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """The resources of a kind that have these tags and have not ended, by id."""
    operation, key, id_field = _TAGGED[kind]
    service = "autoscaling" if kind == "auto-scaling-group" else "ec2"
    wanted = {f"tag:{name}": value for name, value in tags.items()}
    request = {"Filter" if kind == "nat-gateway" else "Filters": filters(wanted)}
    if kind == "instance":
        found = instances(account, wanted)
    elif account.client(service).can_paginate(operation):
        found = account.pages(service, operation, key, **request)
    else:
        found = getattr(account.client(service), operation)(**request)[key]
    return {
        each[id_field]: each
        for each in found
        # What is found here gets deleted, so the filter is not taken on trust.
        if tags.items() <= _tags(each).items() and _state(each) not in _ENDED
    }


def _tags(described: Mapping[str, Any]) -> dict[str, str]:
    return tags_of({"Tags": described.get("Tags") or described.get("TagSet") or []})


def _state(described: Mapping[str, Any]) -> str:
    state = described.get("State", "")
    return str(state["Name"] if isinstance(state, dict) else state).lower()


def fleets(account: Account, creation_id: str) -> list[str]:
    """The ids of a stack's fleets. AWS describes an instant one only by id, so tags find them."""
    wanted = filters({"key": TAG_CLUSTER, "value": creation_id})
    tags = account.pages("ec2", "describe_tags", "Tags", Filters=wanted)
    found = []
    for fleet_id in (tag["ResourceId"] for tag in tags if tag["ResourceId"].startswith("fleet-")):
        described = unless_missing(account.client("ec2").describe_fleets, FleetIds=[fleet_id])
        if any(not f["FleetState"].startswith("deleted") for f in described.get("Fleets", [])):
            found.append(fleet_id)
    return found


def guard_duty(account: Account, creation_id: str) -> list[Resource]:
    """What GuardDuty has put in the stack's own VPC, which cannot be deleted before it."""
    vpcs = tagged(account, "vpc", {TAG_CLUSTER: creation_id})
    return [
        Resource(kind, name)
        for kind in (("vpc-endpoint", "security-group") if vpcs else ())
        for name, each in tagged(account, kind, {"GuardDutyManaged": "true"}).items()
        if each["VpcId"] in vpcs
    ]


def _named(
    account: Account, service: str, operation: str, field: str, *names: str
) -> Iterable[str]:
    get = getattr(account.client(service), operation)
    return [name for name in names if unless_missing(get, **{field: name})]


def parameters(account: Account, path: str) -> list[str]:
    request = {"Path": path, "Recursive": True}
    found = account.pages("ssm", "get_parameters_by_path", "Parameters", **request)
    return [each["Name"] for each in found]


def find(
    account: Account, creation_id: str, kinds: Collection[str] | None = None
) -> list[Resource]:
    """Lists a stack's resources, except the store and the parameter that holds the creation id."""
    names, ours = Names(creation_id), {TAG_CLUSTER: creation_id}
    profiles = (names.node_role, names.controller_role)
    named = partial(_named, account)
    finders: dict[str, Any] = {kind: partial(tagged, account, kind, ours) for kind in _TAGGED}
    finders |= {
        "fleet": partial(fleets, account, creation_id),
        "instance-profile": partial(
            named, "iam", "get_instance_profile", "InstanceProfileName", *profiles
        ),
        "role": partial(named, "iam", "get_role", "RoleName", *profiles, names.scheduler_role),
        "schedule-group": partial(named, "scheduler", "get_schedule_group", "Name", names.prefix),
        "parameter": partial(parameters, account, names.parameters),
    }
    with ThreadPoolExecutor(8) as threads:
        asked = {kind: threads.submit(finders[kind]) for kind in kinds or finders}
        return [Resource(kind, each) for kind in asked for each in sorted(asked[kind].result())]


def orphaned_clusters(account: Account, project: str, stack: str) -> list[str]:
    """Creation ids of this stack's name that have resources, and that no Pulumi state knows.

    A cluster's identity is made first and destroyed last, so one that is alive in another backend
    still has it.
    """
    tags = {TAG_PROJECT: project, TAG_STACK: stack}
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(lambda kind: tagged(account, kind, tags), _TAGGED))
    ids = {_tags(each).get(TAG_CLUSTER) for described in found for each in described.values()}
    path = identity_path(project, stack)
    return sorted(each for each in ids if each and not read_parameter(account, f"{path}/{each}"))
