"""The user's keys and certificates, offered in OpenSSH's order.

A server hangs up after six wrong ones, so the order decides who gets in. Keys and certificates are
handled in their wire form, since asyncssh cannot parse every certificate that a server accepts.
"""

import asyncio
import base64
import os
import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

import asyncssh
from asyncssh import SSHAgentClient, SSHKey, SSHKeyPair

from runner.remote.routes import Route

Signer = Callable[[bytes, bytes], Awaitable[bytes]]
"""Signs data, given with the algorithm's name."""

UNUSABLE = (OSError, ValueError)
_CERTIFICATE = b"-cert-v01@openssh.com"
_RSA_AGENT_FLAGS = {b"rsa-sha2-512": 4, b"rsa-sha2-256": 2, b"ssh-rsa": 0}
_ONE_NAME_FOR_RSA_CERTIFICATES = re.compile(r"OpenSSH_([0-6]\.|7\.[0-7])")


class OfferedKey(SSHKeyPair):
    """A key or certificate to offer, with whatever signs for it."""

    def __init__(self, public: bytes, signer: Signer, server_version: str) -> None:
        kind = _split(public)[0]
        signatures = _signatures(public)
        super().__init__(kind, signatures[-1], signatures, signatures, public, None)
        self._signer = signer
        self._has_one_name = _is_certificate(public) and bool(
            _ONE_NAME_FOR_RSA_CERTIFICATES.search(server_version)
        )

    def set_sig_algorithm(self, sig_algorithm: bytes) -> None:
        # Left to itself, asyncssh spends two of the server's tries on each RSA certificate.
        self.sig_algorithm = sig_algorithm
        if not self._has_one_name:
            self.algorithm = _name(self.public_data, sig_algorithm)

    async def sign_async(self, data: bytes) -> bytes:
        return await self._signer(data, self.sig_algorithm)


async def identities(route: Route, agent: SSHAgentClient, server_version: str) -> list[OfferedKey]:
    """What ssh would offer along a route, less those for which nothing can sign."""
    held: list[bytes] = []
    with suppress(*UNUSABLE):  # no agent is running
        held = [key.public_data for key in await agent.get_keys()]
    named: list[bytes | None] = []
    signers: dict[bytes, Signer] = {}
    for file in route.key_files:
        key = _private(file, version_of(file))
        if key:
            signers[key.public_data] = partial(_sign_with_key, key)
        named.append(key.public_data if key else _public(file))
        if not route.certificates:
            named.append(_public(f"{file}-cert"))
    certificates = list(filter(None, map(_public, route.certificates)))
    order = in_ssh_order(certificates, list(filter(None, named)), held, route.identities_only)
    signers |= {each: partial(_sign_with_agent, agent, each) for each in held if each in order}
    return [
        OfferedKey(public, signers[signer], server_version)
        for public in order
        if _is_allowed(public, route.key_algorithms) and (signer := _signer_of(public, signers))
    ]


def in_ssh_order(
    certificates: Sequence[bytes], named: Sequence[bytes], held: Sequence[bytes], only_named: bool
) -> list[bytes]:
    """CertificateFile's, the agent's that IdentityFile names, its others, then the other files."""
    preferred = [each for each in held if each in named]
    return list(dict.fromkeys([*certificates, *preferred, *([] if only_named else held), *named]))


def agent_path(route: Route) -> str:
    """The agent's socket. Without an agent it is a path that nothing listens on."""
    path = route.agent or os.environ.get("SSH_AUTH_SOCK")
    return path if path and path != "none" else os.devnull


def version_of(file: str) -> object:
    """A value that changes when the file does, for a cache's key."""
    with suppress(OSError):
        stat = os.stat(file)
        return stat.st_mtime_ns, stat.st_size
    return None


def _signer_of(public: bytes, keys: Collection[bytes]) -> bytes | None:
    if public in keys:
        return public
    if not _is_certificate(public):
        return None
    after_nonce = _split(_split(public)[1])[1]  # a certificate repeats its key's fields there
    return next((key for key in keys if after_nonce.startswith(_split(key)[1])), None)


def _is_allowed(public: bytes, algorithms: Collection[str]) -> bool:
    names = (_name(public, signature).decode(errors="replace") for signature in _signatures(public))
    return not algorithms or any(name in algorithms for name in names)


def _signatures(public: bytes) -> list[bytes]:
    """The algorithms that a key can sign with, best first."""
    kind = _split(public)[0]
    plain = kind.replace(_CERTIFICATE, b"@openssh.com" if kind.startswith(b"sk-") else b"")
    return list(_RSA_AGENT_FLAGS) if plain == b"ssh-rsa" else [plain]


def _name(public: bytes, signature: bytes) -> bytes:
    """What a key is called when it is offered with that signature."""
    if _is_certificate(public):
        return signature.removesuffix(b"@openssh.com") + _CERTIFICATE
    return signature


def _is_certificate(public: bytes) -> bool:
    return _split(public)[0].endswith(_CERTIFICATE)


def _split(data: bytes) -> tuple[bytes, bytes]:
    """The first field of SSH's wire form, and the rest."""
    end = 4 + int.from_bytes(data[:4])
    return data[4:end], data[end:]


async def _sign_with_key(key: SSHKey, data: bytes, algorithm: bytes) -> bytes:
    if key.use_executor:  # a security key waits for a touch
        return await asyncio.to_thread(key.sign, data, algorithm)
    return key.sign(data, algorithm)


async def _sign_with_agent(
    agent: SSHAgentClient, public: bytes, data: bytes, algorithm: bytes
) -> bytes:
    return await agent.sign(public, data, _RSA_AGENT_FLAGS.get(algorithm, 0))


@lru_cache(maxsize=64)
def _private(file: str, _version: object) -> SSHKey | None:
    """A file's private key, or none if it is missing or locked: the agent may hold it."""
    with suppress(*UNUSABLE):
        return asyncssh.read_private_key(file)
    return None


def _public(file: str) -> bytes | None:
    """The key or certificate in a file or its `.pub`. A locked key's file shows its public half."""
    for path in (file, f"{file}.pub"):
        with suppress(*UNUSABLE):
            kind, text, *_ = Path(path).read_bytes().split()
            if _split(public := base64.b64decode(text))[0] == kind:
                return public
    with suppress(*UNUSABLE):
        return asyncssh.read_public_key(file).public_data
    return None
