"""The process table. Standard library only: the keeper uses it too."""

import contextlib
import os
import signal
import time
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    parent: int
    name: str
    command: str


def read(pid, entry):
    try:
        with open(f"/proc/{pid}/{entry}", "rb") as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def live():
    """Every process that is not a zombie."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        head, _, tail = read(pid, "stat").rpartition(") ")
        if tail and tail[0] not in "ZX":
            command = read(pid, "cmdline").replace("\0", " ").strip()
            found.append(Process(int(pid), int(tail.split()[1]), head.partition("(")[2], command))
    return found


def is_alive(pid):
    return read(pid, "stat").rpartition(") ")[2][:1] not in ("", "Z", "X")


def descendants(*pids):
    table, parents, found = live(), set(pids), []
    while children := [process for process in table if process.parent in parents]:
        found += children
        parents = {child.pid for child in children}
    return list(dict.fromkeys(found))


def kill_all(find):
    """Kill what `find()` lists, until it lists nothing."""
    while victims := find():
        # Freeze first, so that no process sees a peer die and reacts, as in a power cut.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for victim in victims:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(victim.pid, number)
        time.sleep(0.005)
