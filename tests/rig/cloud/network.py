"""Placement groups, NAT gateways, tags, and the limits and dependencies of a VPC."""

import re

from .api import AwsError, handles, new_id, passes, tag_list, tags_for
from .capacity import ELASTIC_IP_QUOTA, VPC_QUOTA, quota
from .inventory import ec2_ids
from .refusals import invalid, placement_group

DESCRIPTION = re.compile(r"[a-zA-Z0-9. _\-:/()#,@\[\]+=&;{}!$*]{0,255}")


@handles("ec2:CreatePlacementGroup")
def create_placement_group(region, params):
    name, group_id = params["GroupName"], new_id("pg")
    if name in region.placement_groups:
        message = f"The placement group '{name}' already exists."
        raise AwsError("InvalidPlacementGroup.Duplicate", message)
    region.placement_groups[name] = params | {
        "GroupId": group_id,
        "GroupArn": region.arn("ec2", f"placement-group/{name}"),
        "State": "available",
    }
    region.ec2.create_tags([group_id], tags_for("placement-group", params))
    return {"PlacementGroup": region.placement_groups[name]}


@handles("ec2:DescribePlacementGroups")
def describe_placement_groups(region, params):
    found = []
    for name in params.get("GroupNames") or region.placement_groups:
        group = placement_group(region, name)
        tags = region.tags(group["GroupId"])
        fields = {"group-name": name, "strategy": group["Strategy"], "state": group["State"]}
        asked_for = group["GroupId"] in (params.get("GroupIds") or [group["GroupId"]])
        if asked_for and passes(params, tags, fields):
            found.append(group | {"Tags": tag_list(tags)})
    return {"PlacementGroups": found}


@handles("ec2:DeletePlacementGroup")
def delete_placement_group(region, params):
    name = placement_group(region, params["GroupName"])["GroupName"]
    if any(each.placement.group_name == name for each in region.instances()):
        message = f"The placement group '{name}' is in use and may not be deleted."
        raise AwsError("InvalidPlacementGroup.InUse", message)
    del region.placement_groups[name]
    return {}


@handles("ec2:CreateTags")
def create_tags(region, params):
    tags = {tag["Key"]: tag.get("Value", "") for tag in params["Tags"]}
    if any(key.startswith("aws:") for key in tags):
        raise invalid("Tag keys starting with 'aws:' are reserved for internal use")
    region.ec2.do_resources_exist(params["Resources"])
    region.ec2.create_tags(params["Resources"], tags)
    return {}


@handles("ec2:DeleteTags")
def delete_tags(region, params):
    tags = {tag["Key"]: tag.get("Value") for tag in params.get("Tags", [])}
    region.ec2.delete_tags(params["Resources"], tags)
    return {}


@handles("ec2:DescribeTags")
def forget_tags_of_deleted(region, params):
    """As on AWS, the tags of ended instances, fleets and NAT gateways linger."""
    kinds = ("vpc", "subnet", "sg", "igw", "rtb", "eni", "vol", "lt", "key", "pg", "eipalloc")
    existing = {resource_id for ids in ec2_ids(region).values() for resource_id in ids}
    for resource_id in region.ec2.tags.keys() - existing:
        if resource_id.partition("-")[0] in kinds:
            del region.ec2.tags[resource_id]


@handles("ec2:CreateVpc")
def check_vpc_quota(region, params):
    if len(region.ec2.vpcs) >= quota(region, VPC_QUOTA):
        raise AwsError("VpcLimitExceeded", "The maximum number of VPCs has been reached.")


@handles("ec2:AllocateAddress")
def check_address_quota(region, params):
    if len(region.ec2.addresses) >= quota(region, ELASTIC_IP_QUOTA):
        raise AwsError("AddressLimitExceeded", "The maximum number of addresses has been reached.")


@handles("ec2:ReleaseAddress")
def check_address_is_free(region, params):
    for address in region.ec2.addresses:
        if address.allocation_id == params.get("AllocationId") and address.eni:
            raise AwsError("InvalidIPAddress.InUse", f"Address {address.public_ip} is in use.")


@handles("ec2:DescribeNatGateways")
def describe_nat_gateways(region, params):
    found = []
    for nat_id in params.get("NatGatewayIds") or region.ec2.nat_gateways:
        nat = nat_gateway(region, nat_id)
        fields = {
            "nat-gateway-id": nat.id,
            "state": nat.state,
            "subnet-id": nat.subnet_id,
            "vpc-id": nat.vpc_id,
        }
        if passes(params, region.tags(nat.id), fields):
            nat.availability_mode = "zonal"
            found.append(nat)
    return {"NatGateways": found}


def nat_gateway(region, nat_id):
    if nat_id not in region.ec2.nat_gateways:
        raise AwsError("NatGatewayNotFound", f"The Nat Gateway {nat_id} was not found")
    return region.ec2.nat_gateways[nat_id]


@handles("ec2:DeleteNatGateway")
def release_nat_interface(region, params):
    nat = nat_gateway(region, params["NatGatewayId"])
    for address in region.ec2.addresses:
        if address.eni is nat._eni:
            region.ec2.disassociate_address(address=address.public_ip)
    region.ec2.enis.pop(nat._eni.id, None)


@handles("ec2:DeleteSubnet")
def check_subnet_is_empty(region, params):
    if any(each.subnet.id == params["SubnetId"] for each in region.ec2.enis.values()):
        message = f"The subnet '{params['SubnetId']}' has dependencies and cannot be deleted."
        raise AwsError("DependencyViolation", message)


@handles("ec2:DeleteSecurityGroup")
def check_group_is_unused(region, params):
    used = {group.id for each in region.ec2.enis.values() for group in each.group_set}
    used |= {
        rule.source_group.get("GroupId")
        for vpc in region.ec2.groups.values()
        for group in vpc.values()
        if group.id != params.get("GroupId")
        for rule in (*group.ingress_rules, *group.egress_rules)
        if rule.source_group
    }
    if params.get("GroupId") in used:
        raise AwsError(
            "DependencyViolation", f"resource {params['GroupId']} has a dependent object"
        )


@handles(
    "ec2:CreateSecurityGroup",
    "ec2:AuthorizeSecurityGroupIngress",
    "ec2:AuthorizeSecurityGroupEgress",
)
def check_descriptions(region, params):
    if params.get("GroupName", "").startswith("sg-"):
        raise invalid("Group names may not be in the format sg-*.")
    rules = [
        rule
        for permission in params.get("IpPermissions", [])
        for rule in permission.get("IpRanges", []) + permission.get("UserIdGroupPairs", [])
    ]
    if not all(DESCRIPTION.fullmatch(each.get("Description", "")) for each in [params, *rules]):
        raise invalid(
            "Invalid description. Valid descriptions are strings less than 256 characters from "
            "the following set:  a-zA-Z0-9. _-:/()#,@[]+=&;{}!$*"
        )


@handles("ec2:ModifySecurityGroupRules")
def modify_rules(region, params):
    """moto wants ports even for a rule that covers every protocol."""
    rules = {}
    for change in params["SecurityGroupRules"]:
        rule = change["SecurityGroupRule"]
        ports = {"FromPort": -1, "ToPort": -1} if rule.get("IpProtocol") == "-1" else {}
        rules[change["SecurityGroupRuleId"]] = ports | rule
    region.ec2.modify_security_group_rules(params["GroupId"], rules)
    return {"Return": True}
