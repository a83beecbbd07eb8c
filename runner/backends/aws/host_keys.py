"""Learning a node's host key from EC2's console output, and pinning it to the instance id."""

import json
import re
from typing import Any

from botocore.exceptions import ClientError

from infra.aws.account import error_code
from runner.domain.store import Store, read_versioned

VERSION = 1
_BLOCK = re.compile(r"-----BEGIN SSH HOST KEY KEYS-----(.*?)-----END SSH HOST KEY KEYS-----", re.S)
_KEY = re.compile(r"((?:ssh-ed25519|ecdsa-sha2-nistp\d+|ssh-rsa) [A-Za-z0-9+/]{40,}={0,2})(?=\s)")


def keys_in(console: str) -> tuple[str, ...]:
    """The whole keys in every block, since a kernel message can land in the middle of a line."""
    found = (key for block in _BLOCK.findall(console) for key in _KEY.findall(block))
    return tuple(dict.fromkeys(key for key in found if _is_whole(key)))


def _is_whole(key: str) -> bool:
    import asyncssh

    try:
        asyncssh.import_public_key(key)
    except ValueError:
        return False
    return True


def console_of(ec2: Any, instance_id: str) -> str:
    for latest in (True, False):  # only Nitro instances offer the latest output
        try:
            reply = ec2.get_console_output(InstanceId=instance_id, Latest=latest)
            return str(reply.get("Output", ""))
        except ClientError as error:
            if error_code(error) in ("InvalidInstanceID.NotFound", "IncorrectInstanceState"):
                break
            if error_code(error) != "UnsupportedOperation":
                raise
    return ""


def host_keys(ec2: Any, store: Store, instance_id: str) -> tuple[str, ...]:
    """The instance's pinned keys, if it has printed any. Nodes cannot write under `trust/`."""
    pin = f"trust/{instance_id}.json"
    if (pinned := store.get(pin)) is None:
        if not (keys := keys_in(console_of(ec2, instance_id))):
            return ()
        store.prepare()
        if store.create(pin, json.dumps({"version": VERSION, "keys": keys}).encode()):
            return keys
        pinned = store.get(pin) or b""
    fix = "Delete it, and the key is read from EC2 again."
    return read_versioned(pinned, f"{store.url}/{pin}", lambda fields: tuple(fields["keys"]), fix)
