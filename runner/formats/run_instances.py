"""EC2's RunInstances arguments, which Ray and ClearML both pass through, as a pool's keys."""

from infra.model import values as v
from runner.formats.draft import NO_KEY_PAIR, Draft, PoolKeys
from runner.formats.fields import Field

_LEFT_BEHIND = {
    "KeyName": NO_KEY_PAIR,
    "LaunchTemplate": "the stack makes its own launch template; copy its settings into the pool",
    "UserData": "not copied, as it may hold credentials; its commands belong in the pool's `boot`",
    "SecurityGroups": "groups are named by id, in `network.security_group_ids`",
}
_ROOT_DEVICES = ("/dev/sda1", "/dev/xvda")


def apply_arguments(draft: Draft, pool: PoolKeys, arguments: Field) -> None:
    """What `arguments` sets replaces what the pool had."""
    if arguments["InstanceType"]:
        pool["instance_type"] = draft.instance_type(arguments["InstanceType"])
    if arguments["ImageId"].word().lower() != "latest_dlami":
        pool["image"] = draft.image(arguments["ImageId"]) or pool.get("image")
    _market(pool, arguments)
    _disk(draft, pool, arguments["BlockDeviceMappings"])
    _network(draft, pool, arguments)
    placement = arguments["Placement"]
    if placement["GroupName"].is_placeholder:
        placement["GroupName"].note("a placeholder, so the stack makes a placement group")
        pool["placement"] = True
    elif group := placement["GroupName"].word():
        pool["placement"] = group
    if zone := placement["AvailabilityZone"].checked(v.Zone):
        pool["zones"] = [zone]
    for key in ("Arn", "Name"):
        draft.set_profile(arguments["IamInstanceProfile"][key])
    for tagging in arguments["TagSpecifications"].items():
        tagging["ResourceType"].word()  # the stack's tags go on every kind of resource
        draft.add_tag_list(tagging["Tags"])
    arguments.skip(_LEFT_BEHIND)


def _market(pool: PoolKeys, arguments: Field) -> None:
    options = arguments["InstanceMarketOptions"]
    market = options["MarketType"].word().lower()
    if market not in ("", "spot", "capacity-block"):
        raise options["MarketType"].error("should be spot or capacity-block", "Correct it.")
    if market == "spot":
        pool["market"] = "spot"
        pool["max_price"] = options["SpotOptions"]["MaxPrice"].number(0) or None
    if pool.get("market") != "spot":
        target = arguments["CapacityReservationSpecification"]["CapacityReservationTarget"]
        pool["reservation"] = target["CapacityReservationId"].checked(v.ReservationId)


def _disk(draft: Draft, pool: PoolKeys, field: Field) -> None:
    volumes = [each for each in field.items() if each["Ebs"]]
    # A lone mapping under a name like /dev/sdf is a second disk, and leaves the root alone.
    root = next((each for each in volumes if each["DeviceName"].word() in _ROOT_DEVICES), None)
    for other in field.items():
        if root is None or other.steps != root.steps:
            other.note("left out, since a node has one disk; raise `disk.gb`, or use `mounts`")
    if root is not None:
        ebs = root["Ebs"]
        tuning = (("iops", ebs["Iops"]), ("throughput", ebs["Throughput"]))
        pool["disk"] = draft.disk(ebs["VolumeSize"].count(0), ebs["VolumeType"], *tuning)
        always = "a node's disk is always encrypted, and goes with the node"
        ebs.skip({"Encrypted": always, "DeleteOnTermination": always})


def _network(draft: Draft, pool: PoolKeys, arguments: Field) -> None:
    subnets = [*arguments["SubnetIds"].items(), *arguments["SubnetId"].items()]
    draft.add_groups(arguments["SecurityGroupIds"])
    interfaces = arguments["NetworkInterfaces"].items()
    interfaces.sort(
        key=lambda each: (each["NetworkCardIndex"].count(0), each["DeviceIndex"].count(0))
    )
    for position, interface in enumerate(interfaces):
        is_efa = interface["InterfaceType"].word().lower() in ("efa", "efa-only")
        pool["efa"] = pool["efa"] or is_efa
        if position == 0:
            subnets += interface["SubnetId"].items()
            draft.add_groups(interface["Groups"])
            interface.skip(
                {
                    "PrivateIpAddress": "nodes get their addresses from the subnet",
                    "AssociatePublicIpAddress": "the stack's `access` decides on public addresses",
                }
            )
        elif is_efa:
            interface.note("covered by `efa: true`, which sets up every card that the type has")
        else:
            interface.note("left out, since a node has one interface apart from its EFAs")
    if ids := list(filter(None, (subnet.checked(v.SubnetId) for subnet in subnets))):
        pool["subnet_ids"] = ids
