"""Working out the route to an SSH server. OpenSSH reads the user's config, so we agree with it."""

import asyncio
import getpass
import hashlib
import os
import pwd
import re
import shutil
import socket
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from infra.model.errors import BadInput
from runner.domain.backend import Login

_CONNECT_TIMEOUT = 20
_MOST_JUMPS = 8
_LOOKUPS_AT_ONCE = 8
_STRICT = "-o StrictHostKeyChecking=yes -o NoHostAuthenticationForLocalhost=no"

Settings = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Route:
    """All that it takes to connect to one SSH server: address, keys, and any proxy or jump host."""

    name: str
    host: str
    port: int
    user: str
    private_key: str | None = field(default=None, repr=False)
    host_keys: tuple[str, ...] | None = None
    """The pinned keys. Without them, `known_hosts` decides."""
    known_hosts: tuple[str, ...] = ()
    revoked_keys: str | None = None
    host_key_alias: str | None = None
    key_files: tuple[str, ...] = ()
    certificates: tuple[str, ...] = ()
    identities_only: bool = False
    key_algorithms: tuple[str, ...] = ()
    """The kinds of key that may be offered. Without them, all may."""
    agent: str | None = None
    """The agent's socket, or `none`. Without it, SSH_AUTH_SOCK decides."""
    proxy_command: str | None = None
    """For the shell, with its tokens filled in."""
    jump: "Route | None" = None
    connect_timeout: int = _CONNECT_TIMEOUT
    address_family: str = "any"
    bind_address: str | None = None
    config: tuple[Path, ...] = ()


class Routes:
    """Turns logins into routes, asking `ssh -G` once for each."""

    def __init__(self) -> None:
        self._settings: dict[tuple[str, ...], asyncio.Task[Settings]] = {}
        self._lookups = asyncio.Semaphore(_LOOKUPS_AT_ONCE)

    async def of(self, login: Login) -> Route:
        """Resolves a login, leaving out its gateway, which is a node with a login of its own."""
        if login.private_key and login.host_keys is not None:
            user, port = login.user or getpass.getuser(), login.port or 22
            tokens = {"h": login.host, "p": str(port), "r": login.user or ""}
            proxy = _strict(_expand(login.proxy_command, tokens)) if login.proxy_command else None
            return Route(
                name=login.host,
                host=login.host,
                port=port,
                user=user,
                private_key=login.private_key,
                host_keys=login.host_keys,
                proxy_command=proxy,
            )
        given = {
            "-p": login.port,
            "-l": login.user,
            "-i": login.key_file and os.path.expanduser(login.key_file),
            "-o": login.proxy_command and f"ProxyCommand={login.proxy_command}",
        }
        flags = [word for flag, value in given.items() if value for word in (flag, str(value))]
        return await self._resolve(login.host, flags, login.config, 0)

    async def _resolve(
        self, name: str, flags: Sequence[str], config: tuple[Path, ...], depth: int
    ) -> Route:
        if depth > _MOST_JUMPS:
            raise BadInput(
                f"The jump hosts before {name} go round in a circle.",
                "Correct ProxyJump in your SSH config.",
            )
        words = (*config_flags(config), *flags, "--", name)
        if words not in self._settings:
            self._settings[words] = asyncio.create_task(self._ask_ssh(words))
        settings = await asyncio.shield(self._settings[words])
        jump = None
        if hops := _expand(_one(settings, "proxyjump") or "", _tokens(name, settings)):
            jump = await self._resolve(*last_hop(hops), config, depth + 1)
        return route_from(name, settings, jump, config)

    async def _ask_ssh(self, words: Sequence[str]) -> Settings:
        async with self._lookups:
            pipe, nothing = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
            ssh = await asyncio.create_subprocess_exec(
                ssh_program(), "-G", "-T", *words, stdin=nothing, stdout=pipe, stderr=pipe
            )
            printed, complaint = await ssh.communicate()
        if ssh.returncode:
            reason = complaint.decode(errors="replace").strip().partition("\n")[0].strip()
            raise BadInput(
                f"Cannot use the SSH settings for {words[-1]}: {reason}", "Correct your SSH config."
            )
        settings = defaultdict(list)
        for line in os.fsdecode(printed).splitlines():
            key, _, value = line.partition(" ")
            settings[key].append(value)
        return dict(settings)


def last_hop(hops: str) -> tuple[str, list[str]]:
    """The last jump host's name, and ssh's flags for it.

    `ssh -G` prints that one as `user@host:port`, with any IPv4 or IPv6 address in brackets.
    """
    earlier, _, last = hops.rpartition(",")
    user, _, place = last.rpartition("@")
    host, port = place.rsplit(":", 1) if re.search(r":\d+$", place) else (place, "")
    given = {"-l": user, "-p": port, "-J": earlier}
    return host.strip("[]"), [word for pair in given.items() if pair[1] for word in pair]


def ssh_program() -> str:
    if found := shutil.which("ssh"):
        return found
    raise BadInput("OpenSSH's `ssh` is not on PATH.", "Install the openssh-client package.")


def config_flags(config: Sequence[Path]) -> list[str]:
    """ssh's -F, except for the file that it reads anyway: -F would drop the system's config."""
    if not config or config[0] == _account_home() / ".ssh" / "config":
        return []
    return ["-F", str(config[0])]


def route_from(
    name: str, settings: Settings, jump: Route | None, config: tuple[Path, ...]
) -> Route:
    """Builds a route from what `ssh -G` printed, ignoring all that loosens host-key checking."""
    tokens = _tokens(name, settings)

    def paths(key: str) -> tuple[str, ...]:
        texts = (text for text in settings.get(key, ()) if text != "none")
        return tuple(os.path.expanduser(os.path.expandvars(_expand(t, tokens))) for t in texts)

    agent = settings.get("identityagent", ["SSH_AUTH_SOCK"])[0]
    if agent.startswith("$") and not agent.startswith("${"):
        agent = os.environ.get(agent[1:], "none")
    elif agent not in ("none", "SSH_AUTH_SOCK"):
        agent = paths("identityagent")[0]
    proxy = _one(settings, "proxycommand")
    # The second is its name before OpenSSH 8.5.
    kinds = _one(settings, "pubkeyacceptedalgorithms") or _one(settings, "pubkeyacceptedkeytypes")
    return Route(
        name=tokens["n"],
        host=tokens["h"],
        port=int(tokens["p"]),
        user=tokens["r"],
        known_hosts=_known_hosts(settings),
        revoked_keys=next(iter(paths("revokedhostkeys")), None),
        host_key_alias=_one(settings, "hostkeyalias"),
        key_files=paths("identityfile"),
        certificates=paths("certificatefile"),
        identities_only=_one(settings, "identitiesonly") == "yes",
        key_algorithms=tuple(kinds.split(",")) if kinds else (),
        agent=None if agent == "SSH_AUTH_SOCK" else agent,
        proxy_command=_strict(_expand(proxy, tokens)) if proxy else None,
        jump=jump,
        connect_timeout=int(_one(settings, "connecttimeout") or 0) or _CONNECT_TIMEOUT,
        address_family=_one(settings, "addressfamily") or "any",
        bind_address=_one(settings, "bindaddress"),
        config=config,
    )


def _strict(proxy_command: str) -> str:
    """Makes a proxy command that runs `ssh` check host keys too. An option's first value wins."""
    return re.sub(r"^\s*(?:exec\s+)?((?:\S*/)?ssh)(?=\s)", rf"\1 {_STRICT}", proxy_command)


def _known_hosts(settings: Settings) -> tuple[str, ...]:
    own = [f for f in _files(_one(settings, "userknownhostsfile") or "") if f != os.devnull]
    usual = str(Path.home() / ".ssh" / "known_hosts")
    # ssh takes `~` from the account, while the config that we found is under HOME.
    if not own or str(_account_home() / ".ssh" / "known_hosts") in own:
        own.insert(0, usual)
    shared = _files(_one(settings, "globalknownhostsfile") or "")
    return tuple(dict.fromkeys(file for file in own + shared if file != os.devnull))


def _files(text: str) -> list[str]:
    """Splits ssh's list of paths, which has no quotes, so a space may also be part of one."""
    found = []
    for piece in filter(None, re.split(r" (?=[/~])", text)):
        whole = os.path.expanduser(piece)
        found += [whole] if os.path.isdir(os.path.dirname(whole)) else whole.split()
    return found


def _one(settings: Settings, key: str) -> str | None:
    value = settings.get(key, ["none"])[0]
    return None if value == "none" else value


def _tokens(name: str, settings: Settings) -> dict[str, str]:
    here, host = socket.gethostname(), settings["hostname"][0]
    port, user = settings["port"][0], settings["user"][0]
    return {
        "C": hashlib.sha1(f"{here}{host}{port}{user}".encode()).hexdigest(),
        "d": str(Path.home()),
        "h": host,
        "i": str(os.getuid()),
        "k": _one(settings, "hostkeyalias") or name,
        "L": here.partition(".")[0],
        "l": here,
        "n": name,
        "p": port,
        "r": user,
        "u": getpass.getuser(),
    }


def _expand(text: str, tokens: Mapping[str, str]) -> str:
    return re.sub("%(.)", lambda match: {**tokens, "%": "%"}.get(match[1], match[0]), text)


def _account_home() -> Path:
    try:
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:
        return Path.home()
