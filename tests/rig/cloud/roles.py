"""The policies of the account's roles."""

import json

from ..policy import listed


def find(region, name):
    return next((role for role in region.iam.roles.values() if role.name == name), None)


def policies(region, name):
    role = find(region, name)
    if role is None:
        return []
    attached = [
        next(version.document for version in policy.versions if version.is_default)
        for policy in role.managed_policies.values()
    ]
    documents = [*role.policies.values(), *attached]
    return [json.loads(each) if isinstance(each, str) else each for each in documents]


def trusts(region, name, service):
    role = find(region, name)
    statements = listed(json.loads(role.assume_role_policy_document)["Statement"]) if role else []
    return any(
        each["Effect"] == "Allow" and service in listed(each["Principal"].get("Service", []))
        for each in statements
    )
