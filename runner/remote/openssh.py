"""Settings with which OpenSSH's own client reaches a node, and trusts no more than we do."""

import hashlib
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from infra.model.paths import muster_home
from runner.concurrency import gather_or_cancel
from runner.domain.node import Node
from runner.node.disk import aside
from runner.progress import waiting
from runner.remote.client import ClusterClient
from runner.remote.routes import Route, config_flags, ssh_program

Options = dict[str, list[str]]
"""Each keyword with its values, as they are written in a config file."""

_KEY_ENDINGS = ("", ".pub", "-cert.pub")
_STRICT = {
    "StrictHostKeyChecking": ["yes"],
    "NoHostAuthenticationForLocalhost": ["no"],
    "ServerAliveInterval": ["15"],
}


async def routes_to(client: ClusterClient, nodes: Sequence[Node]) -> list[Route]:
    """The way to each node, under its own name and through its gateway if it has one."""
    gateways: dict[str, Route] = {}

    async def route_to(node: Node) -> Route:
        login = await client.reach(node, lambda: client.backend.login(node))
        route = replace(await client.connections.routes.of(login), name=node.name)
        if gateway := login.gateway:
            if gateway.name not in gateways:
                gateways[gateway.name] = await route_to(gateway)
            route = replace(route, jump=gateways[gateway.name])
        return route

    with waiting(client.progress):  # the first alone, so that the gateway is looked up once
        return [await route_to(nodes[0]), *await gather_or_cancel(map(route_to, nodes[1:]))]


def options_for(route: Route) -> Options:
    """A route's options. It saves the files that they name, by content, so those never change."""
    options = {"HostName": [route.host.replace("%", "%%")], "Port": [str(route.port)]}
    options["User"] = [_quoted(route.user)]
    if route.private_key and route.host_keys is not None:
        lines = "".join(f"{route.name} {key.strip()}\n" for key in route.host_keys)
        pinned = _save("known_hosts", lines)
        options |= {
            "IdentityFile": [_path(_save("key", route.private_key))],
            "IdentitiesOnly": ["yes"],
            "HostKeyAlias": [route.name],
            "UserKnownHostsFile": [_path(pinned)],
            "GlobalKnownHostsFile": [_quoted(str(pinned))],
            "UpdateHostKeys": ["no"],
            "CheckHostIP": ["no"],
            # Private addresses repeat, so a shared connection could be another stack's.
            "ControlPath": ["none"],
        }
    else:
        keys = (f for f in route.key_files if any(os.path.exists(f + e) for e in _KEY_ENDINGS))
        options |= {
            "IdentityFile": [_path(file) for file in keys],
            "CertificateFile": [_path(file) for file in route.certificates],
            "IdentitiesOnly": ["yes" if route.identities_only else "no"],
            "IdentityAgent": [_path(route.agent)] if route.agent else [],
            "BindAddress": [route.bind_address] if route.bind_address else [],
            "HostKeyAlias": [route.host_key_alias] if route.host_key_alias else [],
            "UserKnownHostsFile": [" ".join(map(_path, route.known_hosts))],
            "RevokedHostKeys": [_quoted(route.revoked_keys)] if route.revoked_keys else [],
        }
    options |= {**_STRICT, "ProxyCommand": [_proxy(route)]}
    return {keyword: values for keyword, values in options.items() if values}


def render(hosts: Mapping[str, Options]) -> str:
    return "\n".join(
        f"Host {name}\n"
        + "".join(f"  {key} {value}\n" for key, values in options.items() for value in values)
        for name, options in hosts.items()
    )


def command_line(route: Route, command: str | Sequence[str] | None, terminal: bool) -> list[str]:
    words = [ssh_program(), "-F", str(_config_file(route)), *["-t"] * terminal, "--", route.name]
    if not command:
        return words
    return [*words, command if isinstance(command, str) else shlex.join(command)]


def _proxy(route: Route) -> str:
    """The route's ProxyCommand. With ProxyJump, ssh would pass on the config's path unquoted."""
    if route.jump is None:
        return (route.proxy_command or "none").replace("%", "%%")
    ssh = [ssh_program(), "-F", str(_config_file(route.jump))]
    return f"{shlex.join(ssh).replace('%', '%%')} -W '[%h]:%p' -- {shlex.quote(route.jump.name)}"


def _config_file(route: Route) -> Path:
    """Saves a route's config. The user's comes after it, and so adds only what it leaves unsaid."""
    text = render({route.name: options_for(route)})
    if route.host_keys is None:
        system = [] if config_flags(route.config) else [Path("/etc/ssh/ssh_config")]
        files = [str(file.absolute()) for file in (*route.config, *system)]
        text += "Host *\n" + "".join(f"Include {_quoted(file)}\n" for file in files)
    return _save("config", text)


def _save(kind: str, text: str) -> Path:
    data = os.fsencode(text)
    path = muster_home() / "ssh" / f"{kind}-{hashlib.sha256(data).hexdigest()[:16]}"
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with aside(path) as temporary:
        temporary.touch(mode=0o600)
        temporary.write_bytes(data)
    return path


def _path(path: str | Path) -> str:
    return _quoted(str(path).replace("%", "%%"))


def _quoted(text: str) -> str:
    if shlex.quote(text) == text:
        return text
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
