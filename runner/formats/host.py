"""Hosts that the user names, and the checks on their addresses, users and ports."""

import ipaddress
import re
from dataclasses import dataclass

from runner.domain.hardware import SSHConfig

MAX_HOSTS = 10_000
_NAME = re.compile(r"\w[\w.-]{0,239}", re.ASCII)
_USER = re.compile(r"\w[\w.@-]{0,63}", re.ASCII)
_RANGE = re.compile(r"\[([^\[\]:]*)\]")


@dataclass(frozen=True)
class Host:
    """One machine from a hostfile, a resource spec or `--hosts`."""

    address: str
    """An IP address, a DNS name, or a name in the user's SSH config."""
    slots: int | None = None
    user: str | None = None
    port: int | None = None
    gpus: tuple[int, ...] | None = None
    """None where the file does not say."""
    cpus: tuple[int, ...] | None = None
    ssh_group: str | None = None
    ssh: SSHConfig | None = None
    gbps: float | None = None
    shares_address: bool = False

    @property
    def name(self) -> str:
        """Unique, and safe as a folder's name, a label and a word in a hostfile."""
        plain = f"ip6-{self.address.replace(':', '-')}" if ":" in self.address else self.address
        return f"{plain}-{self.port or 22}" if self.shares_address else plain

    @property
    def identity(self) -> tuple[str, int]:
        """Two SSH ports at one address are two nodes, as containers on a machine are."""
        return self.address.lower().removesuffix("."), self.port or 22


def checked_address(text: str) -> str:
    """Raises ValueError with the reason."""
    if ":" in text or re.fullmatch(r"[\d.]+", text):
        try:
            if "%" not in text:
                return str(ipaddress.ip_address(text.removeprefix("[").removesuffix("]")))
        except ValueError:
            pass
    elif _NAME.fullmatch(text):
        return text
    raise ValueError(f"{text[:60]!r} is not a host name or an IP address")


def checked_user(text: str) -> str:
    if not _USER.fullmatch(text):
        raise ValueError("the user's name should be letters, digits and . _ - @")
    return text


def checked_port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 0 < int(text) < 65_536:
        raise ValueError(f"a port should be from 1 to 65535, not {text[:20]!r}")
    return int(text)


def expand(pattern: str) -> list[str]:
    """`gpu[01-03,07]` is four names, as in Slurm and pdsh."""
    if len(pattern) > 2000:
        raise ValueError("a host's name is too long")
    names = [""]
    for position, part in enumerate(_RANGE.split(pattern)):
        endings = _numbers(part) if position % 2 else [part]
        if len(names) * len(endings) > MAX_HOSTS:
            raise ValueError(f"{pattern[:60]!r} is more than {MAX_HOSTS:,} hosts")
        names = [name + ending for name in names for ending in endings]
    return names


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"{part[:20]!r} is not a rising range of numbers, like 01-16")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        numbers += [str(n).zfill(len(match[1])) for n in span[: MAX_HOSTS + 1 - len(numbers)]]
    return numbers
