"""Where EC2 says that instances sit in its network."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError

_IDS_PER_CALL = 100


def switches_of(ec2: Any, instance_ids: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """The switches above each instance, from the top down. Blocking, and best effort.

    An instance is left out if it is not running yet, if its type has no topology, or if the
    caller may not ask.
    """
    found = {}
    for start in range(0, len(instance_ids), _IDS_PER_CALL):
        with suppress(BotoCoreError, ClientError, ResponseParserError):
            # EC2 refuses MaxResults beside ids, so pages come at its default size.
            pages = ec2.get_paginator("describe_instance_topology").paginate(
                InstanceIds=list(instance_ids[start : start + _IDS_PER_CALL])
            )
            for instance in pages.search("Instances[]"):
                if instance and instance.get("NetworkNodes"):
                    found[instance["InstanceId"]] = tuple(instance["NetworkNodes"])
    return found
