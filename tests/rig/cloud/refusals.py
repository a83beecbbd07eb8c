"""What EC2 refuses in a launch request, and moto accepts.

A `spec` has the shape of a launch template's data.
"""

import base64

from moto.ec2.models.instance_types import INSTANCE_TYPES

from .api import AwsError

USER_DATA_LIMIT = 16384


def combination(message):
    return AwsError("InvalidParameterCombination", message)


def invalid(message):
    return AwsError("InvalidParameterValue", message)


def market_of(spec):
    return spec.get("InstanceMarketOptions", {}).get("MarketType", "on-demand")


def slot_of(interface):
    return interface.get("NetworkCardIndex", 0), interface.get("DeviceIndex", 0)


def check_user_data(spec):
    try:
        data = base64.b64decode(spec.get("UserData") or "", validate=True)
    except ValueError:
        message = "Invalid BASE64 encoding of user data."
        raise AwsError("InvalidUserData.Malformed", message) from None
    if len(data) > USER_DATA_LIMIT:
        message = f"User data is limited to {USER_DATA_LIMIT} bytes."
        raise AwsError("InvalidUserData.Malformed", message)


def check_request(region, spec):
    """What a dry run finds, which is also what creating a group finds."""
    name = spec.get("InstanceType")
    if name not in INSTANCE_TYPES:
        raise invalid(f"Invalid value '{name}' for InstanceType.")
    info = INSTANCE_TYPES[name]
    check_user_data(spec)
    check_image(region, spec, info)
    check_interfaces(spec, info)
    check_placement(region, spec, info)
    if market_of(spec) == "spot" and "spot" not in info["SupportedUsageClasses"]:
        raise AwsError("Unsupported", f"The instance type {name} is not supported for Spot.")
    if spec.get("KeyName") and spec["KeyName"] not in region.ec2.key_pairs:
        message = f"The key pair '{spec['KeyName']}' does not exist"
        raise AwsError("InvalidKeyPair.NotFound", message)
    if spec.get("IamInstanceProfile") and not instance_profile(region, spec):
        raise invalid(
            "Value for parameter iamInstanceProfile is invalid. Invalid IAM Instance Profile"
        )


def instance_profile(region, spec):
    wanted = spec.get("IamInstanceProfile", {})
    name = wanted.get("Name") or wanted.get("Arn", "").rpartition("/")[2]
    return region.iam.instance_profiles.get(name) if name else None


def check_image(region, spec, info):
    image = region.ec2.amis.get(spec.get("ImageId"))
    if image is None:
        message = f"The image id '[{spec.get('ImageId')}]' does not exist"
        raise AwsError("InvalidAMIID.NotFound", message)
    supported = info["ProcessorInfo"]["SupportedArchitectures"]
    if image.architecture not in supported:
        raise invalid(
            f"The architecture '{','.join(supported)}' of the specified instance type does not "
            f"match the architecture '{image.architecture}' of the specified AMI."
        )


def check_interfaces(spec, info):
    interfaces, network = spec.get("NetworkInterfaces", []), info["NetworkInfo"]
    if not interfaces:
        return
    if spec.get("SecurityGroupIds") or spec.get("SecurityGroups"):
        raise combination(
            "Network interfaces and an instance-level security groups may not be specified on "
            "the same request"
        )
    if len(interfaces) > 1 and any(each.get("AssociatePublicIpAddress") for each in interfaces):
        raise combination(
            "The associatePublicIPAddress parameter cannot be specified when launching with "
            "multiple network interfaces."
        )
    slots = [slot_of(each) for each in interfaces]
    if len(set(slots)) < len(slots):
        raise invalid("Each network interface requires a unique device index.")
    if (0, 0) not in slots:
        raise invalid("When specifying network interfaces, you must include a device at index 0.")
    if interfaces[slots.index((0, 0))].get("InterfaceType") == "efa-only":
        raise invalid("An EFA-only interface cannot be the primary network interface.")
    cards = {card["NetworkCardIndex"]: card for card in network["NetworkCards"]}
    for index in {card for card, _ in slots}:
        if index not in cards:
            raise invalid(f"Network card index {index} is not supported by {info['InstanceType']}.")
        check_card(cards[index], [i for i in interfaces if slot_of(i)[0] == index], info)
    efas = [each for each in interfaces if each.get("InterfaceType", "").startswith("efa")]
    if len(efas) > network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 0):
        message = f"EFA interface count {len(efas)} exceeds the limit for {info['InstanceType']}."
        raise AwsError("AttachmentLimitExceeded", message)


def check_card(card, interfaces, info):
    where = f"network card {card['NetworkCardIndex']} of {info['InstanceType']}"
    if max(slot_of(each)[1] for each in interfaces) >= card["MaximumNetworkInterfaces"]:
        raise AwsError(
            "AttachmentLimitExceeded", f"The device index exceeds the limit for {where}."
        )
    kinds = [each.get("InterfaceType", "interface") for each in interfaces]
    efas = [kind for kind in kinds if kind.startswith("efa")]
    if efas and not carries_efa(card, info):
        raise AwsError("UnsupportedOperation", f"EFA interfaces are not supported on {where}.")
    if len(efas) > 1:
        raise AwsError("AttachmentLimitExceeded", f"Only one EFA can be attached to {where}.")


def carries_efa(card, info):
    if "InterfaceTypes" in card:
        return any(kind.startswith("efa") for kind in card["InterfaceTypes"])
    is_plain_card = info["InstanceType"].startswith("p6-b300") and card["NetworkCardIndex"] == 0
    return info["NetworkInfo"]["EfaSupported"] and not is_plain_card


def check_placement(region, spec, info):
    name = spec.get("Placement", {}).get("GroupName")
    if not name:
        return
    strategy = placement_group(region, name)["Strategy"]
    if market_of(spec) == "capacity-block":
        raise combination("Capacity Blocks do not support placement groups.")
    if strategy not in info.get("PlacementGroupInfo", {}).get("SupportedStrategies", []):
        raise combination(
            f"{strategy.title()} placement groups are not supported by the "
            f"'{info['InstanceType']}' instance type."
        )


def placement_group(region, name):
    if name not in region.placement_groups:
        raise AwsError("InvalidPlacementGroup.Unknown", f"The placement group '{name}' is unknown.")
    return region.placement_groups[name]


def check_at_launch(region, spec, subnet):
    """What only a real launch finds."""
    image, zone = region.ec2.amis[spec["ImageId"]], subnet.availability_zone
    snapshot = image.ebs_snapshot
    for mapping in spec.get("BlockDeviceMappings", []):
        size = mapping.get("Ebs", {}).get("VolumeSize") or snapshot.volume.size
        if mapping["DeviceName"] == image.root_device_name and size < snapshot.volume.size:
            raise AwsError(
                "InvalidBlockDeviceMapping",
                f"Volume of size {size}GB is smaller than snapshot '{snapshot.id}', "
                f"expect size >= {snapshot.volume.size}GB",
            )
    if zone not in region.offerings.get(spec["InstanceType"], []):
        raise AwsError(
            "Unsupported",
            f"Your requested instance type ({spec['InstanceType']}) is not supported in your "
            f"requested Availability Zone ({zone}). Please retry your request by not specifying "
            "an Availability Zone.",
        )
    name = spec.get("Placement", {}).get("GroupName")
    if name and placement_group(region, name)["Strategy"] == "cluster":
        for member in region.instances():
            if member.placement.group_name == name and member.placement.zone != zone:
                raise combination(f"The placement group '{name}' is in {member.placement.zone}.")
    for owner in [spec, *spec.get("NetworkInterfaces", [])]:
        for group_id in owner.get("SecurityGroupIds") or owner.get("Groups") or []:
            group = region.ec2.get_security_group_from_id(group_id)
            if group is None or group.vpc_id != subnet.vpc_id:
                message = f"The security group '{group_id}' does not exist in VPC '{subnet.vpc_id}'"
                raise AwsError("InvalidGroup.NotFound", message)
