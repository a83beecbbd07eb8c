"""Finds and ends the processes of local nodes."""

import fcntl
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from infra.local.openssh import MARKER
from infra.model.errors import ClusterError

if TYPE_CHECKING:
    import psutil

SUPERVISOR_GRACE = 60.0
_KILL_LIMIT = 30.0
_LINUX = sys.platform == "linux"
_SUPERVISORS = "home/.muster/nodes/*/jobs/*/attempt-*/supervisor.pid"


class ProcessEntry(NamedTuple):
    """One live process. It is `marked` if it is recognisably a node's."""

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


def belonging(processes: list[ProcessEntry], known: set[int]) -> set[int]:
    """Those that are marked or `known`, and their descendants, which may have shed the mark."""
    found = {process.pid for process in processes if process.marked or process.pid in known}
    while children := {process.pid for process in processes if process.parent in found} - found:
        found |= children
    return found


def _list(prefixes: tuple[str, ...]) -> list[ProcessEntry]:
    import psutil  # late, since most callers only check that the servers are up

    processes = []
    for pid in psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            info = process.as_dict(["ppid", "status", "environ"])
            marked = (info["environ"] or {}).get(MARKER, "").startswith(prefixes)
            with suppress(psutil.Error, OSError):
                marked = marked or _is_server(process, prefixes)
            if info["status"] != psutil.STATUS_ZOMBIE:
                processes.append(ProcessEntry(pid, info["ppid"], marked))
    return processes


def _is_server(process: "psutil.Process", prefixes: tuple[str, ...]) -> bool:
    """sshd overwrites its own environment, so its mark is the node's log on its standard error.

    psutil leaves out a log that was deleted. Linux still names it, and elsewhere the listener is
    then known by its config file.
    """
    if _LINUX:
        logs = [os.readlink(f"/proc/{process.pid}/fd/2").removesuffix(" (deleted)")]
    elif any(f"sshd -D -e -f {each}" in " ".join(process.cmdline()) for each in prefixes):
        return True
    else:
        logs = [file.path for file in process.open_files() if file.fd == 2]
    return any(log.startswith(prefixes) and log.endswith("/sshd.log") for log in logs)


def _send(pid: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)
