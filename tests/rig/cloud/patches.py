"""The few changes to moto's own classes. Everything else goes through `api.handles`."""

import ipaddress
import itertools
import os

from moto.ec2 import utils
from moto.ec2.models import elastic_ip_addresses, instances, nat_gateways, security_groups, vpcs
from moto.ec2.models import elastic_network_interfaces as interfaces

_spare_addresses = itertools.count(int(ipaddress.ip_address("127.250.0.4")))


def spare_address():
    """A loopback address outside every rig's private network."""
    return str(ipaddress.ip_address(next(_spare_addresses)))


def private_address(cidr=None, ipv6=False):
    if ipv6 or (cidr and ipaddress.ip_network(cidr).is_loopback):
        return utils.random_private_ip(cidr, ipv6)
    return spare_address()


class Attachment(interfaces.Attachment):
    def __init__(self, interface):
        super().__init__(interface)
        self.network_card_index = getattr(interface, "card", 0)


def rule_description(rule):
    return rule.ip_range.get("Description") or rule.source_group.get("Description")


def apply():
    os.environ["MOTO_EC2_LOAD_DEFAULT_AMIS"] = "false"
    os.environ["MOTO_IAM_LOAD_MANAGED_POLICIES"] = "true"
    interfaces.Attachment = Attachment
    security_groups.SecurityGroupRule.description = property(rule_description)
    interfaces.random_public_ip = elastic_ip_addresses.random_ip = spare_address
    for module in (interfaces, instances, nat_gateways, vpcs):
        module.random_private_ip = private_address
    utils.EC2_PREFIX_TO_RESOURCE.update(
        {"pg": "placement-group", "fleet": "fleet", "cr": "capacity-reservation"}
    )
    utils.filter_dict_attribute_mapping.update(
        {"placement-group-name": "placement.group_name", "instance-lifecycle": "lifecycle"}
    )
