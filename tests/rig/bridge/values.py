"""Values, between Pulumi's shape and Terraform's."""

import json

import msgpack

PULUMI_UNKNOWN = "04da6b54-80e4-46f7-96ec-b56ff0331ba9"
SECRET_SIGNATURE = {"4dabf18193072939515e22adb298388d": "1b47061264138c4ac30d75fd1eb44270"}
UNKNOWN = msgpack.ExtType(0, b"\0")


def pack(value):
    return {"msgpack": msgpack.packb(value)}


def unpack(value):
    return msgpack.unpackb(value.msgpack or b"\xc0", ext_hook=lambda *_: UNKNOWN)


def to_terraform(kind, value, path=""):
    """Raise ValueError for a property that the provider does not have, instead of dropping it."""
    if value is None:
        return None
    if value == PULUMI_UNKNOWN:
        return UNKNOWN
    if kind.kind == "object":
        return _object_to_terraform(kind, value, path)
    if kind.kind == "map":
        return {
            key: to_terraform(kind.element, item, f"{path}{key}.")
            for key, item in value.items()
            if item is not None
        }
    if kind.kind in ("list", "set"):
        items = value if isinstance(value, list) else [value]
        return [to_terraform(kind.element, item, path) for item in items]
    return _scalar(kind.kind, value)


def _object_to_terraform(kind, value, path):
    known = set(kind.pulumi_names.values())
    for key, item in value.items():
        if key not in known and item is not None and not key.startswith("__"):
            raise ValueError(f"the Terraform provider has no property {path}{key}")
    result = {}
    for name, key in kind.pulumi_names.items():
        field = kind.fields[name]
        result[name] = to_terraform(field.type, value.get(key), f"{path}{key}.")
        if result[name] is None and field.block and field.type.kind != "object":
            result[name] = {} if field.type.kind == "map" else []
    return result


def _scalar(kind, value):
    if kind != "string" and isinstance(value, str):
        value = json.loads(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value) if kind == "string" and not isinstance(value, str) else value


def to_pulumi(kind, value, secrets=True):
    if value is None:
        return None
    if value is UNKNOWN:
        return PULUMI_UNKNOWN
    if kind.kind == "object":
        return _object_to_pulumi(kind, value, secrets)
    if kind.kind == "map":
        return {key: to_pulumi(kind.element, item, secrets) for key, item in value.items()}
    if kind.kind in ("list", "set"):
        return [to_pulumi(kind.element, item, secrets) for item in value]
    return value


def _object_to_pulumi(kind, value, secrets):
    result = {}
    for name, key in kind.pulumi_names.items():
        field = kind.fields[name]
        item = to_pulumi(field.type, value[name], secrets)
        if field.at_most_one and isinstance(item, list):
            item = item[0] if item else None
        if item is not None:
            hide = secrets and field.sensitive and item != PULUMI_UNKNOWN
            result[key] = {**SECRET_SIGNATURE, "value": item} if hide else item
    return result
