"""Deleting a stack's AWS resources without Pulumi. The plain functions block."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any

from botocore.exceptions import ClientError

from infra.aws.account import Account, error_code, is_missing
from infra.aws.state import ALIVE, creation_id_in
from infra.model.names import identity_path
from infra.model.outputs import TAG_CLUSTER, TAG_POOL
from runner.backends.aws import autoscaling, inventory
from runner.backends.aws.calls import call_aws, call_aws_shielded
from runner.backends.provision import Cleanup
from runner.domain.backend import Backend
from runner.domain.results import Resource
from runner.progress import Progress, waiting
from runner.pulumi_cli.operations import StackState
from runner.pulumi_cli.project import short_name
from runner.text import join_names

MACHINES = ("auto-scaling-group", "fleet", "instance")
_TERMINATED_PER_CALL = 500
_PASSING = ("Dependency", "InUse", "InProgress", "Conflict", "Contention", "State", "AuthFailure")

Delete = Callable[[Account, str], None]


def _by(service: str, operation: str, field: str, **more: Any) -> Delete:
    def delete(account: Account, name: str) -> None:
        value = [name] if field.endswith("Ids") else name
        reply = getattr(account.client(service), operation)(**{field: value}, **more)
        # Calls that take a list report a refusal inside a successful reply.
        for refused in reply.get("Unsuccessful") or reply.get("UnsuccessfulFleetDeletions") or []:
            raise ClientError({"Error": refused["Error"]}, operation)

    return delete


def _route_table(account: Account, table_id: str) -> None:
    ec2 = account.client("ec2")
    for table in ec2.describe_route_tables(RouteTableIds=[table_id])["RouteTables"]:
        for each in table.get("Associations", []):
            ec2.disassociate_route_table(AssociationId=each["RouteTableAssociationId"])
    ec2.delete_route_table(RouteTableId=table_id)


def _internet_gateway(account: Account, gateway_id: str) -> None:
    ec2 = account.client("ec2")
    found = ec2.describe_internet_gateways(InternetGatewayIds=[gateway_id])["InternetGateways"]
    for each in (each for gateway in found for each in gateway.get("Attachments", [])):
        ec2.detach_internet_gateway(InternetGatewayId=gateway_id, VpcId=each["VpcId"])
    ec2.delete_internet_gateway(InternetGatewayId=gateway_id)


def _instance_profile(account: Account, name: str) -> None:
    iam = account.client("iam")
    for role in iam.get_instance_profile(InstanceProfileName=name)["InstanceProfile"]["Roles"]:
        iam.remove_role_from_instance_profile(InstanceProfileName=name, RoleName=role["RoleName"])
    iam.delete_instance_profile(InstanceProfileName=name)


def _role(account: Account, name: str) -> None:
    iam = account.client("iam")
    for policy in account.pages("iam", "list_role_policies", "PolicyNames", RoleName=name):
        iam.delete_role_policy(RoleName=name, PolicyName=policy)
    attached = "list_attached_role_policies", "AttachedPolicies"
    for policy in account.pages("iam", *attached, RoleName=name):
        iam.detach_role_policy(RoleName=name, PolicyArn=policy["PolicyArn"])
    iam.delete_role(RoleName=name)


# In an order in which each depends only on those below it.
_DELETIONS: dict[str, Delete] = {
    "auto-scaling-group": _by(
        "autoscaling", "delete_auto_scaling_group", "AutoScalingGroupName", ForceDelete=True
    ),
    "fleet": _by("ec2", "delete_fleets", "FleetIds", TerminateInstances=True),
    "instance": _by("ec2", "terminate_instances", "InstanceIds"),
    "nat-gateway": _by("ec2", "delete_nat_gateway", "NatGatewayId"),
    "elastic-ip": _by("ec2", "release_address", "AllocationId"),
    "vpc-endpoint": _by("ec2", "delete_vpc_endpoints", "VpcEndpointIds"),
    "volume": _by("ec2", "delete_volume", "VolumeId"),
    "network-interface": _by("ec2", "delete_network_interface", "NetworkInterfaceId"),
    "launch-template": _by("ec2", "delete_launch_template", "LaunchTemplateId"),
    "placement-group": _by("ec2", "delete_placement_group", "GroupName"),
    "key-pair": _by("ec2", "delete_key_pair", "KeyName"),
    "security-group": _by("ec2", "delete_security_group", "GroupId"),
    "route-table": _route_table,
    "subnet": _by("ec2", "delete_subnet", "SubnetId"),
    "internet-gateway": _internet_gateway,
    "vpc": _by("ec2", "delete_vpc", "VpcId"),
    "instance-profile": _instance_profile,
    "schedule-group": _by("scheduler", "delete_schedule_group", "Name"),
    "role": _role,
    "parameter": _by("ssm", "delete_parameter", "Name"),
}
KINDS = tuple(_DELETIONS)


def delete(account: Account, resources: Sequence[Resource]) -> dict[Resource, ClientError]:
    """Tries once to delete each resource, and returns AWS's refusals."""
    refusals = {}
    for kind in KINDS:
        names = [each.id for each in resources if each.kind == kind]
        for name in _unterminated(account, names) if kind == "instance" else names:
            try:
                _DELETIONS[kind](account, name)
            except ClientError as error:
                if not is_missing(error):
                    refusals[Resource(kind, name)] = error
    return refusals


def _unterminated(account: Account, instance_ids: list[str]) -> list[str]:
    """Ends them in batches, and returns those of the batches that failed, as one id fails all."""
    left = []
    for start in range(0, len(instance_ids), _TERMINATED_PER_CALL):
        batch = instance_ids[start : start + _TERMINATED_PER_CALL]
        try:
            account.client("ec2").terminate_instances(InstanceIds=batch)
        except ClientError:
            left += batch
    return left


def may_pass(error: ClientError) -> bool:
    """Whether it is refused only because something that uses it is still on its way out."""
    return any(word in error_code(error) for word in _PASSING)


def empty_pool(account: Account, creation_id: str, pool: str) -> int:
    """Ends all of a pool's instances, below its minimum too. Returns how many were running."""
    alive = [key for key, state in _states(account, creation_id, pool).items() if state in ALIVE]
    for name, group in autoscaling.describe(account, creation_id, pool).items():
        if group.minimum:
            autoscaling.set_minimum(account, name, 0)
        if group.desired:
            autoscaling.resize(account, name, 0)
    for refusal in delete(account, [Resource("instance", each) for each in alive]).values():
        raise refusal
    return len(alive)


def is_empty(account: Account, creation_id: str, pool: str) -> bool:
    """Whether the pool has no instance. One shutting down still ties its placement to a zone."""
    live = autoscaling.describe(account, creation_id, pool).values()
    return not (any(group.members for group in live) or _states(account, creation_id, pool))


def _states(account: Account, creation_id: str, pool: str) -> dict[str, str]:
    found = inventory.tagged(account, "instance", {TAG_CLUSTER: creation_id, TAG_POOL: pool})
    return {key: each["State"]["Name"] for key, each in found.items()}


_GONE_WITHIN = 2400.0
_BLOCKED_ROUNDS = 8
# These come and go with groups and jobs, so Pulumi never has them.
_NEVER_RECORDED = ("instance", "volume", "network-interface", "parameter")
# Any other kind is Pulumi's name for its type, with hyphens.
_PULUMI_TYPES = {"auto-scaling-group": "group", "elastic-ip": "eip"}


class AwsCleanup(Cleanup):
    """Removes what an AWS stack has that Pulumi did not record, or could not delete."""

    def __init__(
        self,
        project: str,
        stack: str,
        state: StackState,
        values: Mapping[str, Any],
        progress: Progress,
    ) -> None:
        super().__init__()
        # In another account or region everything would seem to be gone already.
        region, expected = state.home or (values.get("aws:region"), None)
        applied = (state.cluster or {}).get("aws") or {}
        profile = applied.get("profile") or values.get("aws:profile")
        self._account = Account.signed_in(region, profile, expected)
        self._names, self._progress = (project, short_name(stack)), progress
        self._creation_id = creation_id_in(state.deployment, *self._names)

    async def unrecorded(self, state: StackState) -> list[Resource]:
        if self._creation_id is None:
            return []
        kinds = [kind for kind in KINDS if kind not in _NEVER_RECORDED]
        found = await call_aws(inventory.find, self._account, self._creation_id, kinds)
        # An id alone says too little: a role and its instance profile, for one, share theirs.
        recorded = {(r["type"].rpartition(":")[2].lower(), r.get("id")) for r in state.resources}
        return [
            each
            for each in found
            if (_PULUMI_TYPES.get(each.kind, each.kind.replace("-", "")), each.id) not in recorded
        ]

    async def remove_unrecorded(self, state: StackState, spared: Collection[str]) -> None:
        """`spared` has ids, or whole kinds."""

        async def find() -> list[Resource]:
            found = await self.unrecorded(state)
            return [each for each in found if each.id not in spared and each.kind not in spared]

        self.left = await self._remove(find)

    async def sweep(self, state: StackState) -> bool:
        """Removes all but the identity parameter, by which a later `down` would find the rest."""
        if self._creation_id:
            self.swept += await self.unrecorded(state)
            self.left = await self._remove_cluster(self._creation_id)
        return True

    async def finish(self, backend: Backend | None) -> None:
        """Removes the rest, and what a plain `pulumi destroy` left of an earlier namesake."""
        if self.left:
            return
        orphans = await call_aws(inventory.orphaned_clusters, self._account, *self._names)
        for creation_id in dict.fromkeys(filter(None, [self._creation_id, *orphans])):
            if found := await call_aws(inventory.find, self._account, creation_id):
                self.swept += [each for each in found if each.kind != "parameter"]
                self.left |= await self._remove_cluster(creation_id)
        if self._creation_id and not self.left:
            # It is still there if `up` was killed while making it.
            identity = Resource("parameter", f"{identity_path(*self._names)}/{self._creation_id}")
            refusals = await call_aws_shielded(delete, self._account, [identity])
            self.left |= {resource: str(error) for resource, error in refusals.items()}
        self.swept = [each for each in dict.fromkeys(self.swept) if each not in self.left]

    async def _remove_cluster(self, creation_id: str) -> dict[Resource, str]:
        """Removes the machines first, so that the deadline stays armed while one is left."""
        where = (self._account, creation_id)

        async def everything() -> list[Resource]:
            ours = await call_aws(inventory.find, *where)
            return ours + await call_aws(inventory.guard_duty, *where)

        if left := await self._remove(lambda: call_aws(inventory.find, *where, MACHINES)):
            return dict.fromkeys(await everything(), "kept while machines remain") | left
        return await self._remove(everything)

    async def _remove(self, find: Callable[[], Awaitable[list[Resource]]]) -> dict[Resource, str]:
        started, blocked, pause = time.monotonic(), 0, 0.25
        with waiting(self._progress):
            while found := await find():
                self._progress.waiting(f"Removing {join_names(list(map(str, found)), 3)}")
                refusals = await call_aws_shielded(delete, self._account, found)
                blocked = blocked + 1 if len(refusals) == len(found) else 0
                hopeless = blocked and not any(map(may_pass, refusals.values()))
                late = time.monotonic() - started > _GONE_WITHIN
                if hopeless or late or blocked > _BLOCKED_ROUNDS:
                    # A refusal may also mean that the thing has just gone.
                    found = await find()
                    return {each: str(refusals.get(each, "still being deleted")) for each in found}
                await asyncio.sleep(pause)
                pause = min(pause * 2, 15)
        return {}
