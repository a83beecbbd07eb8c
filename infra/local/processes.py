"""Finding and ending what runs on local nodes."""

import fcntl
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from infra.local.openssh import MARKER
from infra.model.errors import ClusterError

SUPERVISOR_GRACE = 60.0
_KILL_LIMIT = 30.0
_SUPERVISORS = "home/.muster/nodes/*/jobs/*/attempt-*/supervisor.pid"


class Process(NamedTuple):
    pid: int
    parent: int
    marked: bool


def is_held(lock: Path) -> bool:
    """Whether its holder lives. Unlike a pid, a lock cannot pass to a stranger after a reboot."""
    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def read_pid(file: Path) -> int | None:
    try:
        pid = int(file.read_bytes())
    except (OSError, ValueError):
        return None
    return pid if pid > 1 else None


def stop_nodes(folders: list[Path]) -> None:
    """Lets no one else in, gives jobs time to save their results, and kills what is left."""
    for folder in folders:
        if is_held(folder / "sshd.lock") and (pid := read_pid(folder / "sshd.pid")):
            _send(pid, signal.SIGTERM)
    _stop_supervisors(folders)
    kill_under(folders)


def _stop_supervisors(folders: list[Path]) -> None:
    told: set[Path] = set()
    deadline = time.monotonic() + SUPERVISOR_GRACE
    while time.monotonic() < deadline:
        alive = {file for folder in folders for file in folder.glob(_SUPERVISORS) if is_held(file)}
        if not alive:
            return
        for file in alive - told:
            if pid := read_pid(file):
                _send(pid, signal.SIGTERM)
                _send(pid, signal.SIGCONT)
                told.add(file)
        time.sleep(0.05)


def kill_under(folders: list[Path]) -> None:
    """Kills the processes of every node in or below `folders`, which need not exist any more."""
    deadline = time.monotonic() + _KILL_LIMIT
    doomed: set[int] = set()
    while doomed := belonging(_list(tuple(f"{each}/" for each in folders)), doomed) - {os.getpid()}:
        if time.monotonic() > deadline:
            raise ClusterError(
                f"Processes of a local node did not end: {', '.join(map(str, sorted(doomed)))}.",
                "End them yourself (they may belong to another user), then try again.",
            )
        for pid in doomed:
            _send(pid, signal.SIGKILL)
        time.sleep(0.02)


def belonging(processes: list[Process], known: set[int]) -> set[int]:
    """Those that are marked or `known`, and their descendants, which may have shed the mark."""
    found = {process.pid for process in processes if process.marked or process.pid in known}
    while children := {process.pid for process in processes if process.parent in found} - found:
        found |= children
    return found


def _list(prefixes: tuple[str, ...]) -> list[Process]:
    """sshd overwrites its own environment, so its mark is the node's log on its standard error."""
    return list_from_proc(prefixes) if Path("/proc/self/stat").exists() else list_from_ps(prefixes)


def list_from_proc(prefixes: tuple[str, ...]) -> list[Process]:
    marks = tuple(os.fsencode(f"{MARKER}={prefix}") for prefix in prefixes)
    processes = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            state, parent = (entry / "stat").read_bytes().rpartition(b")")[2].split()[:2]
        except (OSError, ValueError):
            continue
        marked = False
        with suppress(OSError):
            variables = (entry / "environ").read_bytes().split(b"\0")
            marked = any(variable.startswith(marks) for variable in variables)
        with suppress(OSError):
            marked = marked or _is_server_log(os.readlink(entry / "fd" / "2"), prefixes)
        if state != b"Z":
            processes.append(Process(int(entry.name), int(parent), marked))
    return processes


def list_from_ps(prefixes: tuple[str, ...]) -> list[Process]:
    """For systems without /proc."""
    servers, pid = set(), ""
    for line in _lines("lsof", "-nPw", "-a", "-d", "2", "-u", str(os.getuid()), "-Fpn"):
        if line.startswith("p"):
            pid = line[1:]
        elif line.startswith("n") and _is_server_log(line[1:], prefixes):
            servers.add(pid)
    processes = []
    for line in _lines("ps", "axeww", "-o", "pid=", "-o", "ppid=", "-o", "stat=", "-o", "command="):
        fields = line.split(None, 3)
        if len(fields) == 4 and (fields[0] + fields[1]).isdigit() and fields[2][0] != "Z":
            marked = fields[0] in servers or any(f" {MARKER}={each}" in line for each in prefixes)
            processes.append(Process(int(fields[0]), int(fields[1]), marked))
    return processes


def _is_server_log(path: str, prefixes: tuple[str, ...]) -> bool:
    return path.startswith(prefixes) and path.removesuffix(" (deleted)").endswith("/sshd.log")


def _lines(*command: str) -> list[str]:
    # In the C locale both programs would escape the letters of a path that is not ASCII.
    env = {"PATH": "/bin:/usr/bin:/usr/sbin", "LC_ALL": "en_US.UTF-8"}
    return os.fsdecode(subprocess.run(command, env=env, capture_output=True).stdout).split("\n")


def _send(pid: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)
