"""Asking EC2 which network switches are above each instance."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError

from infra.aws.account import filters
from runner.domain.node import Node

_IDS_PER_CALL = _LARGEST_PAGE = 100

Switches = dict[str, tuple[str, ...]]


def switches_above(ec2: Any, nodes: Sequence[Node]) -> Switches:
    """As `switches_of`, with an entry for every node, which is empty where EC2 does not say."""
    ids = [node.instance_id or "" for node in nodes]
    if len(ids) <= _IDS_PER_CALL:
        found = switches_of(ec2, ids)
    else:  # a fifth of the calls, at the price of hearing about the account's other such machines
        alike: dict[str, str | list[str]] = {
            "instance-type": sorted({node.instance_type or "" for node in nodes}),
            "availability-zone": sorted({node.zone or "" for node in nodes}),
        }
        found = _described(ec2, Filters=filters(alike), MaxResults=_LARGEST_PAGE)
    return {each: found.get(each, ()) for each in ids}


def switches_of(ec2: Any, instance_ids: Sequence[str]) -> Switches:
    """The switches above each instance, from the top down. Blocking, and best effort.

    An instance is left out if it is not running yet, if its type has no topology, or if the
    caller may not ask.
    """
    found: Switches = {}
    for start in range(0, len(instance_ids), _IDS_PER_CALL):
        # EC2 refuses MaxResults beside ids, so pages come at its default size.
        found |= _described(ec2, InstanceIds=list(instance_ids[start : start + _IDS_PER_CALL]))
    return found


def _described(ec2: Any, **request: Any) -> Switches:
    found = {}
    with suppress(BotoCoreError, ClientError, ResponseParserError):
        pages = ec2.get_paginator("describe_instance_topology").paginate(**request)
        for instance in pages.search("Instances[]"):
            if instance and instance.get("NetworkNodes"):
                found[instance["InstanceId"]] = tuple(instance["NetworkNodes"])
    return found
