import base64
import json
import socket
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import pytest

from tests.rig.account import IMAGE, A, B, document, nic

pytestmark = pytest.mark.slow


def refused(text):
    from botocore.exceptions import ClientError

    return pytest.raises(ClientError, match=text)


CLOSE = {"Placement": {"GroupName": "close"}}
BLOCK = {"InstanceMarketOptions": {"MarketType": "capacity-block"}}


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        (
            {"NetworkInterfaces": [nic(AssociatePublicIpAddress=True), nic(1, 1)]},
            "multiple network",
        ),
        ({"NetworkInterfaces": [nic(kind="efa-only")]}, "cannot be the primary"),
        ({"NetworkInterfaces": [nic(), nic(0, 1, "efa-only")]}, "Only one EFA"),
        ({"NetworkInterfaces": [nic(), nic(4, 1)]}, "card index 4"),
        ({"NetworkInterfaces": [nic(), nic()]}, "unique device index"),
        ({"NetworkInterfaces": [nic()], "SecurityGroupIds": ["sg-1"]}, "instance-level security"),
        ({"NetworkInterfaces": [nic()], "InstanceType": "t3.micro"}, "EFA interfaces are not"),
        ({"NetworkInterfaces": [nic()], "InstanceType": "p6-b300.48xlarge"}, "on network card 0"),
        ({"InstanceType": "c7g.large"}, "architecture"),
        ({"InstanceType": "ml.p2.xlarge"}, "Invalid value"),
        ({"ImageId": "ami-0123456789abcdef0"}, "does not exist"),
        ({"UserData": base64.b64encode(bytes(16385)).decode()}, "16384 bytes"),
        ({"zones": (A, B), **CLOSE}, "one Availability Zone"),
        ({"InstanceType": "t3.micro", **CLOSE}, "Cluster placement groups are not"),
        (CLOSE | BLOCK, "Capacity Blocks do not"),
        ({"size": 5}, "max size:4"),
        ({"mixed": ["c5.large"], "InstanceMarketOptions": {"MarketType": "spot"}}, "Incompatible"),
    ],
)
def test_what_aws_refuses(aws, request_, reason):
    with refused(reason):
        aws.group(**request_)


def test_a_small_root_disk_fails_only_at_launch(aws):
    aws.group(BlockDeviceMappings=[{"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": 74}}])
    assert "expect size >= 75GB" in aws.failure()


def test_instances_carry_their_template(aws):
    aws.group(NetworkInterfaces=[nic(), *(nic(n, 1, "efa-only") for n in (1, 2, 3))], **CLOSE)
    (instance,) = aws.instances()
    interfaces = [
        (each["Attachment"]["NetworkCardIndex"], each["InterfaceType"], "PrivateIpAddress" in each)
        for each in instance["NetworkInterfaces"]
    ]
    assert interfaces == [(0, "efa", True), *((n, "efa-only", False) for n in (1, 2, 3))]
    assert instance["Placement"]["GroupName"] == "close"
    assert {"Key": "aws:ec2launchtemplate:version", "Value": "1"} in instance["Tags"]
    assert f"instance {instance['InstanceId']}" in aws.cloud.leftovers()
    with refused("InUse"):
        aws.ec2.delete_placement_group(GroupName="close")
    with refused("DependencyViolation"):
        aws.ec2.delete_subnet(SubnetId=aws.subnets[A])


def test_a_security_group_stays_while_anothers_rule_names_it(aws):
    vpc = aws.ec2.describe_subnets(SubnetIds=[aws.subnets[A]])["Subnets"][0]["VpcId"]
    named, naming = (
        aws.ec2.create_security_group(GroupName=name, Description=name, VpcId=vpc)["GroupId"]
        for name in ("named", "naming")
    )
    peers = [{"GroupId": named}, {"GroupId": naming}]
    rule = {"IpProtocol": "-1", "UserIdGroupPairs": peers}
    aws.ec2.authorize_security_group_ingress(GroupId=naming, IpPermissions=[rule])
    with refused("DependencyViolation"):
        aws.ec2.delete_security_group(GroupId=named)
    for group in (naming, named):
        aws.ec2.delete_security_group(GroupId=group)


def test_a_group_keeps_partial_capacity_and_fills_later(aws):
    aws.cloud.set_capacity(1, zone=A)
    aws.group(2)
    assert len(aws.cloud.nodes()) == 1
    assert "do not have sufficient p4d.24xlarge capacity" in aws.failure()
    aws.cloud.set_capacity(None, zone=A)
    assert len(aws.cloud.nodes()) == 2


def test_a_mixed_group_falls_back_to_its_next_type(aws):
    aws.cloud.set_capacity(0, instance_type="c5.large", market="spot")
    aws.group(mixed=["c5.large", "m5.large"])
    (instance,) = aws.instances()
    assert (instance["InstanceType"], instance["InstanceLifecycle"]) == ("m5.large", "spot")


def test_scale_in_spares_protected_instances(aws):
    aws.group(2)
    oldest = aws.cloud.nodes()[0].id
    aws.scaling.set_instance_protection(
        AutoScalingGroupName="group", InstanceIds=[oldest], ProtectedFromScaleIn=True
    )
    aws.resize(0)
    assert [node.id for node in aws.cloud.nodes()] == [oldest]


def test_quotas_are_reported_and_enforced(aws):
    aws.cloud.quotas["L-417A185B"] = 96
    quota = aws.cloud.client("service-quotas").get_service_quota(
        ServiceCode="ec2", QuotaCode="L-417A185B"
    )
    assert quota["Quota"]["Value"] == 96
    aws.group(2)
    assert len(aws.instances()) == 1
    assert "vCPU limit of 96" in aws.failure()


def test_a_capacity_block_gives_its_count_when_nothing_else_is_left(aws):
    block = aws.cloud.reserve("p4d.24xlarge", A, 1, block=True)
    aws.cloud.set_capacity(0)
    target = {"CapacityReservationTarget": {"CapacityReservationId": block}}
    aws.group(2, CapacityReservationSpecification=target, **BLOCK)
    assert [each["CapacityReservationId"] for each in aws.instances()] == [block]
    (held,) = aws.ec2.describe_capacity_reservations()["CapacityReservations"]
    assert (held["ReservationType"], held["AvailableInstanceCount"]) == ("capacity-block", 0)


@pytest.mark.parametrize(("zones", "expected"), [([A], []), ([A, B], [B, B])])
def test_a_fleet_is_whole_in_one_zone_or_empty(aws, zones, expected):
    aws.cloud.set_capacity(1, zone=A)
    overrides = [{"SubnetId": aws.subnets[zone]} for zone in zones]
    fleet = aws.ec2.create_fleet(
        Type="instant",
        LaunchTemplateConfigs=[
            {"LaunchTemplateSpecification": aws.template(), "Overrides": overrides}
        ],
        TargetCapacitySpecification={
            "TotalTargetCapacity": 2,
            "DefaultTargetCapacityType": "on-demand",
        },
        OnDemandOptions={"MinTargetCapacity": 2, "SingleAvailabilityZone": True},
    )
    assert [each["ErrorCode"] for each in fleet["Errors"]] == ["InsufficientInstanceCapacity"]
    assert [each["Placement"]["AvailabilityZone"] for each in aws.instances()] == expected
    assert len(aws.cloud.nodes({"aws:ec2:fleet-id": fleet["FleetId"]})) == len(expected)
    (described,) = aws.ec2.describe_fleets(FleetIds=[fleet["FleetId"]])["Fleets"]
    assert described["Errors"] == fleet["Errors"]
    aws.ec2.delete_fleets(FleetIds=[fleet["FleetId"]], TerminateInstances=True)


def test_prices_need_every_filter_and_can_be_withheld(aws):
    def prices(**wanted):
        filters = [{"Type": "TERM_MATCH", "Field": k, "Value": v} for k, v in wanted.items()]
        pricing = aws.cloud.client("pricing", "us-east-1")
        return pricing.get_products(ServiceCode="AmazonEC2", Filters=filters)["PriceList"]

    aws.cloud.prices["c5.large"] = 1.5
    exact = {"operatingSystem": "Linux", "tenancy": "Shared", "preInstalledSw": "NA"}
    exact |= {"capacitystatus": "Used", "marketoption": "OnDemand"}
    (product,) = prices(instanceType="c5.large", regionCode="us-west-2", **exact)
    assert '"USD": "1.5000000000"' in product
    assert len(prices(instanceType="c5.large")) > 1
    spot = aws.ec2.describe_spot_price_history(InstanceTypes=["c5.large"], AvailabilityZone=A)
    assert [float(each["SpotPrice"]) for each in spot["SpotPriceHistory"]] == [0.6]
    aws.cloud.fail("pricing:*", "AccessDeniedException")
    with refused("AccessDeniedException"):
        prices(instanceType="c5.large")


def test_a_newer_image_leaves_the_old_one_usable(aws):
    aws.cloud.publish_images()
    assert aws.cloud.client("ssm").get_parameter(Name=IMAGE)["Parameter"]["Value"] != aws.image
    (image,) = aws.ec2.describe_images(ImageIds=[aws.image])["Images"]
    assert image["RootDeviceName"] == "/dev/sda1"
    assert image["BlockDeviceMappings"][0]["Ebs"]["VolumeSize"] == 75


@pytest.mark.filterwarnings("ignore:.*does not match an error shape")
def test_a_schedule_fires_only_as_far_as_its_role_allows(aws):
    scheduler, iam, now = aws.cloud.client("scheduler"), aws.cloud.client("iam"), datetime.now(UTC)
    request = {
        "Name": "deadline",
        "ScheduleExpression": "rate(5 minutes)",
        "FlexibleTimeWindow": {"Mode": "OFF"},
        "Target": {
            "Arn": "arn:aws:scheduler:::aws-sdk:autoscaling:deleteAutoScalingGroup",
            "RoleArn": aws.role,
            "Input": json.dumps({"AutoScalingGroupName": "group", "ForceDelete": True}),
        },
    }
    aws.group()
    with refused("earlier than 5 minutes ago"):
        scheduler.create_schedule(StartDate=now - timedelta(minutes=6), **request)
    scheduler.create_schedule(StartDate=now + timedelta(hours=1), **request)
    assert aws.cloud.fire_schedules(at=now) == []
    with pytest.raises(AssertionError, match="autoscaling:DeleteAutoScalingGroup"):
        aws.cloud.fire_schedules()
    allowed = document(Action="autoscaling:Delete*", Resource="arn:*:autoScalingGroupName/group")
    iam.put_role_policy(RoleName="role", PolicyName="deadline", PolicyDocument=allowed)
    assert [each.error for each in aws.cloud.fire_schedules()] == [None]
    assert aws.cloud.nodes() == []
    assert [each.error for each in aws.cloud.fire_schedules()] == ["ValidationError"]
    scheduler.delete_schedule(Name="deadline")


def test_a_reply_comes_in_one_piece_after_the_go_ahead(shared_cloud):
    head = b"PUT /absent/key HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 1\r\n"
    address = ("127.0.0.1", urlsplit(shared_cloud.url).port)
    for _ in range(20):
        with socket.create_connection(address, timeout=30) as connection:
            connection.sendall(head + b"Expect: 100-continue\r\n\r\n")
            assert connection.recv(1 << 16).startswith(b"HTTP/1.1 100 Continue")
            connection.sendall(b"x")
            assert b"NoSuchBucket" in connection.recv(1 << 16)
