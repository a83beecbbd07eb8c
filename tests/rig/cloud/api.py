"""How the rig takes over an AWS action from moto."""

import fnmatch
import secrets
from datetime import UTC, datetime

from moto.core.exceptions import ServiceException

HANDLERS = {}


class AwsError(ServiceException):
    """`AwsError(code, message)` reaches the client as that AWS error."""


def handles(*actions):
    """Register `handler(region, params)`. It returns the reply, or None to let moto answer."""

    def register(handler):
        HANDLERS.update(dict.fromkeys(actions, handler))
        return handler

    return register


def now():
    return datetime.now(UTC)


def new_id(prefix):
    return f"{prefix}-{secrets.token_hex(9)[:17]}"


def tag_list(tags):
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def tags_for(resource_type, params):
    return {
        tag["Key"]: tag.get("Value", "")
        for spec in params.get("TagSpecifications", [])
        if spec.get("ResourceType") == resource_type
        for tag in spec.get("Tags", [])
    }


def passes(params, tags, fields):
    """Whether a resource with these tags and filterable fields passes the request's filters."""
    for item in params.get("Filters") or params.get("Filter") or []:
        name = item["Name"]
        if name.startswith("tag:"):
            values = [tags[name[4:]]] if name[4:] in tags else []
        elif name in ("tag-key", "tag-value"):
            values = tags.keys() if name == "tag-key" else tags.values()
        elif name in fields:
            values = [fields[name]]
        else:
            raise AwsError("InvalidParameterValue", f"The filter '{name}' is invalid")
        patterns = [pattern.replace("[", "[[]") for pattern in item.get("Values", [])]
        if not any(fnmatch.fnmatchcase(value, p) for value in values for p in patterns):
            return False
    return True
