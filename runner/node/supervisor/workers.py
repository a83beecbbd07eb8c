"""The processes that a supervisor has started on its node, and how they are brought to an end."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections.abc import Callable

from .. import disk, processes
from ..logformat import NO_RANK, STDERR, STDOUT
from ..outputs.writes import OpenFiles, Writing
from ..paths import AttemptDir
from ..protocol import ProcessSpec, Task
from .folder_keeper import FolderKeeper

_LEFTOVER_GRACE = 3.0


class Workers:
    """The launchers, services and ranks of one attempt on this node."""

    def __init__(self, task: Task, paths: AttemptDir, keeper: FolderKeeper) -> None:
        self._keeper = keeper
        self._task = task
        self._paths = paths
        self._marker = processes.marker_of(paths)
        self._guardian = os.getppid()
        self._launchers: list[subprocess.Popen[bytes]] = []
        self._services: list[subprocess.Popen[bytes]] = []
        self._shims: dict[int, int] = {}
        self._daemon: subprocess.Popen[bytes] | None = None
        self._stand_ins: list[int] = []
        self._codes: dict[int, int] = {}
        self._kill_at: float | None = None
        self.is_gone = False
        """It was told to stop and no process is left, so none can appear."""
        self.open_files = OpenFiles(self.being_written)

    @property
    def stopping(self) -> bool:
        return self._kill_at is not None

    def spawn(self, process: ProcessSpec) -> subprocess.Popen[bytes]:
        """It enters the job's folder by itself, since a dead mount would block us here."""
        run = self._paths.run
        with (
            run.pipe(NO_RANK, STDOUT).open("wb") as out,
            run.pipe(NO_RANK, STDERR).open("wb") as err,
        ):
            return subprocess.Popen(
                [_bytes(word) for word in process["argv"]],
                env={_bytes(name): _bytes(value) for name, value in process["env"].items()},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    def start(self, process: ProcessSpec, service: bool = False) -> None:
        (self._services if service else self._launchers).append(self.spawn(process))

    def start_daemon(self, process: Callable[[], ProcessSpec]) -> None:
        """MPI's daemon for this node. The first node keeps asking, and it starts once."""
        if self._daemon is None and not self.stopping:
            self.start(process())
            self._daemon = self._launchers[-1]

    def daemon_is_over(self) -> bool:
        return self._daemon is not None and self._daemon.poll() is not None

    def spare(self, pid: int) -> None:
        """Marks a process as part of the launcher, which must outlast the ranks."""
        self._stand_ins.append(pid)

    def rank_started(self, rank: int, shim: int) -> None:
        self._shims[rank] = shim
        if self.stopping:
            processes.send(processes.family(self.members(), [shim]), signal.SIGTERM)

    def rank_exited(self, rank: int, code: int) -> None:
        self._codes[rank] = code

    def broken_launcher(self) -> int | None:
        """The exit status of a launcher that failed, or of a service that ended at all."""
        failed = [code for each in self._launchers if (code := each.poll())]
        ended = [code or 1 for each in self._services if (code := each.poll()) is not None]
        return next(iter(failed + ended), None)

    def launchers_are_over(self) -> bool:
        return all(each.poll() is not None for each in self._launchers)

    def all_succeeded(self) -> bool:
        return all(self._codes.get(rank["rank"]) == 0 for rank in self._task["launch"]["ranks"])

    def vanished_rank(self) -> int | None:
        """A rank whose shim was killed, and so will never say how it ended."""
        for rank, shim in self._shims.items():
            try:
                os.kill(shim, 0)
            except ProcessLookupError:
                if rank not in self._codes:
                    return rank
        return None

    def has_exited(self, rank: int) -> bool:
        return rank in self._codes

    def members(self) -> dict[int, int]:
        if self.is_gone:
            return {}
        stopping = self.stopping  # before the look, which another thread may be taking
        # A container engine's monitors are adopted too, and must not be taken for the job.
        adopter = None if self._task["container"] else self._adopter()
        found = processes.tree(self._marker, adopter, self._keeper.folder.stuck)
        self.is_gone = stopping and not found
        return found

    def being_written(self) -> Writing:
        return processes.open_for_writing(self.members(), self._keeper.real_path)

    def terminate(self, grace: float) -> None:
        """TERM now, and KILL after `grace`. Asking again can only bring the KILL forward."""
        first = not self.stopping
        self._kill_at = min(self._kill_at or float("inf"), time.monotonic() + grace)
        if first:
            disk.remove(self._paths.run.running)
            processes.send(self._workers(), signal.SIGTERM)

    def terminate_leftovers(self) -> None:
        self.terminate(min(_LEFTOVER_GRACE, self._task["limits"]["grace"]))

    def has_stopped(self) -> bool:
        """Whether the user's processes are gone, or have had all the time that they get."""
        assert self._kill_at is not None
        workers, late = self._workers(), time.monotonic() - self._kill_at
        if workers and late >= 0:
            self.open_files.killed(processes.open_for_writing(workers, self._keeper.real_path))
            processes.send(workers, signal.SIGKILL)
        unreported = set(self._shims) - set(self._codes) and self.vanished_rank() is None
        return not (workers or unreported) or late > 5

    def sweep(self) -> list[int]:
        if container := self._task["container"]:
            from ..workspace import containers

            try:
                engine = containers.find_engine(container["engine"])
                containers.remove(engine, containers.name_for(self._marker))
            except RuntimeError:
                pass  # with no engine there is no container
        elif self.is_gone:
            return []
        return processes.sweep(
            self._marker, None if container else self._adopter(), self._keeper.folder.stuck
        )

    def _workers(self) -> set[int]:
        launchers = [each.pid for each in self._launchers + self._services]
        return processes.workers(
            self.members(), launchers, [*self._shims.values(), *self._stand_ins]
        )

    def _adopter(self) -> int:
        return self._guardian if os.getppid() == self._guardian else os.getpid()


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
