"""Reads a hostfile: one host per line, with an optional count of slots."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from infra.model.errors import BadInput
from infra.model.files import read_text

_LINE = re.compile(
    r"(?:(?P<user>\w[\w.-]*)@)?(?P<name>\w[\w.-]*)"
    r"(?:(?:\s*:\s*|\s+(?:slots\s*=\s*)?)(?P<slots>[1-9]\d{0,4}))?"
    r"(?:\s+max[-_]slots\s*=\s*\d+)?",
    re.ASCII | re.IGNORECASE,
)


@dataclass(frozen=True)
class Host:
    name: str
    slots: int | None
    user: str | None


def read_hostfile(path: Path, note: Callable[[str], None]) -> list[Host]:
    hosts: dict[str, Host] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not (text := line.partition("#")[0].strip()):
            continue
        if not (match := _LINE.fullmatch(text)):
            raise BadInput(
                f"{path}, line {number}: cannot read {text[:60]!r} as a host.",
                "Write `host` or `host slots=N`. A port belongs in your SSH config.",
            )
        host = Host(match["name"], int(match["slots"]) if match["slots"] else None, match["user"])
        if hosts.setdefault(host.name.lower(), host) is not host:
            note(f"{path}, line {number}: {host.name} is listed twice, and counts once.")
    if not hosts:
        raise BadInput(f"{path} names no host.", "Write one host per line.")
    return list(hosts.values())
