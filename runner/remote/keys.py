"""The keys on a route, as asyncssh's options: those that we trust, and those that we offer."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import asyncssh
from asyncssh import SSHKey, SSHKeyPair, SSHKnownHosts

from infra.model.errors import BadInput
from runner.remote.routes import Route

_UNUSABLE = (OSError, ValueError)


def trusted(route: Route) -> dict[str, Any]:
    """The host keys to trust, as lists: given None or a file name, asyncssh may check nothing."""
    if route.host_keys is None:
        lists = _known(route)
    else:
        lists = ([asyncssh.import_public_key(key) for key in route.host_keys], [], [])
    return {
        "known_hosts": lists,
        "host_key_alias": route.host_key_alias,
        # With these too, a key of another type is refused as a wrong key, and not as a bad line.
        "server_host_key_algs": "+ssh-ed25519,ecdsa-sha2-nistp256,rsa-sha2-512",
        # Either would vouch for a host without its key.
        "x509_trusted_certs": None,
        "gss_kex": False,
    }


def offered(route: Route) -> dict[str, Any]:
    if route.private_key:
        key = _private_key(route.private_key)
        return {"client_keys": [key], "agent_path": None, "gss_host": None}
    pairs = [
        pair
        for file in route.key_files
        for pair in _pairs(file, route.certificates, _version(file))
    ]
    agent = route.agent or os.environ.get("SSH_AUTH_SOCK")
    options = {"client_keys": pairs, "agent_path": None if agent == "none" else agent}
    if not route.identities_only:
        return options
    files = [file + ending for file in route.key_files for ending in ("", ".pub", "-cert.pub")]
    named = list(filter(None, (_identity(f, _version(f)) for f in (*files, *route.certificates))))
    return options | ({"agent_identities": named} if named else {"agent_path": None})


def _known(route: Route) -> tuple[list[SSHKey], list[SSHKey], list[SSHKey]]:
    """Host keys, authorities and revoked keys, looked up under the names that ssh uses."""
    names = [route.host_key_alias or route.host]
    if route.port != 22 and not route.host_key_alias:
        names.insert(0, f"[{route.host}]:{route.port}")
    files = _read_known_hosts(tuple((file, _version(file)) for file in route.known_hosts))
    matches = [files.match(name, "", None) for name in names]
    best = next((match for match in matches if match[0] or match[1]), matches[0])
    revoked = [key for match in matches for key in match[2]]
    return list(best[0]), list(best[1]), revoked + _revoked(route.revoked_keys)


def _revoked(file: str | None) -> list[SSHKey]:
    if file is None:
        return []
    with suppress(*_UNUSABLE):
        if not Path(file).read_bytes().startswith(b"SSHKRL"):
            return list(asyncssh.read_public_key_list(file))
    raise BadInput(
        f"Cannot read {file}, which RevokedHostKeys names, as a list of public keys.",
        "List one key per line there, or mark the keys `@revoked` in your known hosts.",
    )


@lru_cache(maxsize=16)
def _read_known_hosts(files: tuple[tuple[str, object], ...]) -> SSHKnownHosts:
    known = SSHKnownHosts()
    for file, _ in files:
        with suppress(OSError):
            for line in Path(file).read_text(errors="replace").splitlines():
                with suppress(ValueError):  # ssh skips a damaged line
                    known.load(line)
    return known


@cache
def _private_key(text: str) -> SSHKey:
    return asyncssh.import_private_key(text)


@lru_cache(maxsize=64)
def _pairs(file: str, certificates: tuple[str, ...], _stamp: object) -> Sequence[SSHKeyPair]:
    """A file's key pairs, or none if it is missing or locked: the agent may hold its key."""
    with suppress(*_UNUSABLE):
        return asyncssh.load_keypairs([file], certlist=[c for c in certificates if _version(c)])
    return []


@lru_cache(maxsize=256)
def _identity(file: str, _stamp: object) -> bytes | None:
    """What the agent knows a key by. A private key's file has it even under a passphrase."""
    for read in (asyncssh.read_public_key, asyncssh.read_certificate):
        with suppress(*_UNUSABLE):
            return read(file).public_data
    return None


def _version(file: str) -> object:
    with suppress(OSError):
        stat = os.stat(file)
        return stat.st_mtime_ns, stat.st_size
    return None
