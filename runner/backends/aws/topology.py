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
    """The switches above each node's instance, from the top down. Blocking, and best effort.

    There are none for an instance that is not running yet, if its type has no topology, or if the
    caller may not ask.
    """
    ids = [node.instance_id or "" for node in nodes]
    # EC2 refuses MaxResults beside ids, so pages come at its default size.
    request: dict[str, Any] = {"InstanceIds": ids}
    if len(ids) > _IDS_PER_CALL:
        # A fifth of the calls, at the price of hearing about the account's other such machines.
        alike: dict[str, str | list[str]] = {
            "instance-type": sorted({node.instance_type or "" for node in nodes}),
            "availability-zone": sorted({node.zone or "" for node in nodes}),
        }
        request = {"Filters": filters(alike), "MaxResults": _LARGEST_PAGE}
    found = {}
    with suppress(BotoCoreError, ClientError, ResponseParserError):
        pages = ec2.get_paginator("describe_instance_topology").paginate(**request)
        for instance in pages.search("Instances[]") if ids else ():
            if instance and instance.get("NetworkNodes"):
                found[instance["InstanceId"]] = tuple(instance["NetworkNodes"])
    return {each: found.get(each, ()) for each in ids}
