"""Pointing this process at a simulated account, and things that a user would already have."""

import contextlib
import ipaddress
import os
from typing import NamedTuple

import pytest

from infra.aws.account import Account


@contextlib.contextmanager
def account_of(cloud):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in cloud.env.items():
            patch.setenv(name, value)
        yield Account()


class ExistingVpc(NamedTuple):
    id: str
    public: list
    private: str
    group: str


def existing_vpc(cloud):
    ec2 = cloud.client("ec2")
    vpc = ec2.create_vpc(CidrBlock=cloud.cidr)["Vpc"]["VpcId"]
    blocks = ipaddress.ip_network(cloud.cidr).subnets(4)
    *public, private = (
        ec2.create_subnet(
            VpcId=vpc, CidrBlock=str(next(blocks)), AvailabilityZone=cloud.region + letter
        )["Subnet"]["SubnetId"]
        for letter in "aba"
    )
    internet = ec2.create_internet_gateway()["InternetGateway"]["InternetGatewayId"]
    ec2.attach_internet_gateway(InternetGatewayId=internet, VpcId=vpc)
    table = ec2.create_route_table(VpcId=vpc)["RouteTable"]["RouteTableId"]
    ec2.create_route(RouteTableId=table, DestinationCidrBlock="0.0.0.0/0", GatewayId=internet)
    for subnet in public:
        ec2.associate_route_table(RouteTableId=table, SubnetId=subnet)
    group = ec2.create_security_group(GroupName="web", Description="web", VpcId=vpc)["GroupId"]
    return ExistingVpc(vpc, public, private, group)
