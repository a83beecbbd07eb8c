"""Looks up the things that a config names and the stack does not make. None means not there."""

from typing import Any

from botocore.exceptions import ClientError

from infra.aws.account import Account, error_code, filters, unless_missing
from infra.aws.state import read_parameter
from infra.model.config import StackConfig
from infra.model.facts import Reservation, Vpc
from infra.model.images import default_user
from infra.model.pinned import Image
from infra.model.plan import SubnetPlan


def find_image(account: Account, source: str) -> Image | None:
    image_id = read_parameter(account, source) if source.startswith("/") else source
    if not image_id or not image_id.startswith("ami-"):
        return None
    describe = account.client("ec2").describe_images
    for image in unless_missing(describe, ImageIds=[image_id]).get("Images", []):
        root = image.get("RootDeviceName")
        sizes = [
            mapping["Ebs"]["VolumeSize"]
            for mapping in image.get("BlockDeviceMappings", [])
            if mapping["DeviceName"] == root and "Ebs" in mapping
        ]
        if sizes and image.get("State") == "available":
            return Image(
                id=image_id,
                source=source,
                architecture=image["Architecture"],
                root_device=root,
                gb=sizes[0],
                user=default_user(image.get("Name", ""), root),
            )
    return None


def find_vpc(account: Account, config: StackConfig) -> Vpc | None:
    def describe(what: str, key: str, wanted: dict[str, str]) -> list[Any]:
        return account.pages("ec2", f"describe_{what}", key, Filters=filters(wanted))

    vpc_id = config.network.vpc_id
    if vpc_id is None:
        first = describe("subnets", "Subnets", {"subnet-id": config.subnet_ids[0]})
        vpc_id = first[0]["VpcId"] if first else None
    vpcs = describe("vpcs", "Vpcs", {"vpc-id": vpc_id}) if vpc_id else []
    if not vpc_id or not vpcs:
        return None
    inside = {"vpc-id": vpc_id}
    is_public: dict[str, bool] = {}
    for table in describe("route_tables", "RouteTables", inside):
        public = any(
            route.get("DestinationCidrBlock") == "0.0.0.0/0"
            and route.get("GatewayId", "").startswith("igw-")
            for route in table["Routes"]
        )
        for association in table["Associations"]:
            is_public["main" if association.get("Main") else association.get("SubnetId")] = public
    return Vpc(
        id=vpc_id,
        cidrs=[
            each["CidrBlock"]
            for each in vpcs[0]["CidrBlockAssociationSet"]
            if each["CidrBlockState"]["State"] == "associated"
        ],
        subnets=[
            SubnetPlan(
                id=subnet["SubnetId"],
                zone=subnet["AvailabilityZone"],
                public=is_public.get(subnet["SubnetId"], is_public.get("main", False)),
            )
            for subnet in describe("subnets", "Subnets", inside)
        ],
        security_group_ids=[
            group["GroupId"] for group in describe("security_groups", "SecurityGroups", inside)
        ],
    )


def find_reservation(account: Account, reservation_id: str) -> Reservation | None:
    describe = account.client("ec2").describe_capacity_reservations
    request = {"CapacityReservationIds": [reservation_id]}
    for found in unless_missing(describe, **request).get("CapacityReservations", []):
        return Reservation(
            instance_type=found["InstanceType"],
            zone=found["AvailabilityZone"],
            state=found["State"],
            available=found.get("AvailableInstanceCount", 0),
            is_block=found.get("ReservationType") == "capacity-block",
            placement_group=found.get("PlacementGroupArn", "").partition("/")[2] or None,
            end=found.get("EndDate"),
        )
    return None


def has_placement_group(account: Account, name: str) -> bool:
    describe = account.client("ec2").describe_placement_groups
    return bool(unless_missing(describe, GroupNames=[name]).get("PlacementGroups"))


def has_instance_profile(account: Account, name_or_arn: str) -> bool:
    get, name = account.client("iam").get_instance_profile, name_or_arn.rpartition("/")[2]
    try:
        return bool(unless_missing(get, InstanceProfileName=name))
    except ClientError as error:
        # People who are handed a profile often may not read IAM. EC2 checks it at launch.
        if error_code(error) == "AccessDenied":
            return True
        raise
