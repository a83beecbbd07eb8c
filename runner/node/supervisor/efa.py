"""Reads NCCL's log for signs that a job is paying for EFA and not using it."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from .. import disk

_NETWORK = re.compile(rb"NCCL INFO Using network (.+?)\s*$", re.M)
_PROVIDER = re.compile(rb"Selected provider is (\w+)(?:.*?\(found (\d+) nics\))?", re.I)


def complaints(log: bytes, interfaces: int) -> list[str]:
    found = []
    slow = "Traffic between nodes will be many times slower. Run `doctor` on this cluster."
    for network in _NETWORK.findall(log):
        if network.lower() in (b"socket", b"ib"):
            name = network.decode(errors="replace")
            found.append(f"EFA IS NOT IN USE: NCCL fell back to its {name} network. {slow}")
    for provider, count in _PROVIDER.findall(log):
        if provider.lower() != b"efa":
            found.append(f"EFA IS NOT IN USE: libfabric chose {provider.decode()}. {slow}")
        elif count and int(count) < interfaces:
            found.append(
                f"EFA IS PARTLY IN USE: NCCL found {int(count)} of {interfaces} interfaces. "
                "Run `doctor` on this cluster."
            )
    return list(dict.fromkeys(found))


class NcclLogChecker:
    """A reader of the job's output, and of the files into which NCCL writes its INFO lines."""

    def __init__(
        self,
        folder: Path,
        interfaces: int,
        warn: Callable[[str], None],
        note: Callable[[str], None],
    ) -> None:
        self._folder = folder
        self._interfaces = interfaces
        self._warn = warn
        self._note = note
        self._read: dict[Path, int] = {}

    def check(self, log: bytes) -> None:
        if b"NCCL" in log:
            for complaint in complaints(log, self._interfaces):
                self._warn(complaint)

    def read_files(self) -> None:
        for path in self._folder.iterdir():
            data = disk.read_range(path, self._read.get(path, 0), 4 << 20)
            whole = data[: data.rfind(b"\n") + 1]
            self._read[path] = self._read.get(path, 0) + len(whole)
            self.check(whole)
            for line in whole.decode(errors="replace").splitlines():
                if "NCCL WARN" in line:
                    self._note(line)
