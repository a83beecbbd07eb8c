"""Getting a node ready for its ranks: code, setup and the container."""

from __future__ import annotations

import asyncio
import os
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .. import disk
from ..paths import AttemptDir
from ..protocol import ProcessSpec, SetupSpec, Task
from . import containers, snapshot
from .environment import Environment

Spawn = Callable[[ProcessSpec], "subprocess.Popen[bytes]"]


class StepFailed(Exception):
    """A command that prepares the node has failed."""

    def __init__(self, what: str, code: int) -> None:
        super().__init__(f"{what} exited with status {code}")
        self.code = code


class Preparation:
    """The steps between a node's having the code and its being ready for ranks."""

    def __init__(
        self,
        task: Task,
        paths: AttemptDir,
        environment: Environment,
        spawn: Spawn,
        note: Callable[[str], None],
    ) -> None:
        self._task = task
        self._paths = paths
        self._environment = environment
        self._spawn = spawn
        self._note = note
        self._image = task["container"]["image"] if task["container"] else ""
        self.folder: Path | None = None
        """Where setup has run."""

    async def set_up(self) -> None:
        task = self._task
        self._paths.scratch.mkdir(parents=True, exist_ok=True)
        if registry := containers.ecr_registry(self._image) if task["aws"] else None:
            await asyncio.to_thread(self._log_in, *registry)
        if task["setup"]:
            self._image = await self._set_up(task["setup"]) or self._image

    async def start(self) -> None:
        """Starts the container, or tries `activate`, once the job's folder is filled."""
        task = self._task
        if task["container"]:
            await self._engine(self._environment.container().start(self._image))
            await self._step("Looking for bash and python3 in the image", ["python3", "-c", ""])
        elif task["activate"]:
            await self._step("`activate`", ["true"])

    async def _set_up(self, setup: SetupSpec) -> str | None:
        """Runs setup in the project's own folder, unless it has. Returns the image that it made."""
        home = self._paths.node.setups / setup["project"]
        home.mkdir(parents=True, exist_ok=True)
        folder, record = home / "work", home / "done.json"
        while (lock := disk.try_lock(home / "lock")) is None:
            await asyncio.sleep(0.2)
        try:
            await asyncio.to_thread(self._refresh, home)
            made = f"muster-setup-{setup['project']}:{setup['stamp'][:16]}"
            image = made if self._task["container"] else None
            if disk.read_json(record) != setup["stamp"] or (image and not self._has_image(image)):
                disk.remove(record)
                self._note("Running setup")
                await self._run_setup(setup["script"], folder, image)
                disk.write_json(record, setup["stamp"])
            self.folder = folder
            return image
        finally:
            os.close(lock)

    def _refresh(self, home: Path) -> None:
        """Brings setup's copy of the code up to date, since an editable install points at it."""
        node, snapshot_id = self._paths.node, self._task["snapshot"]
        before = disk.read_json(home / "code.json") or {"id": None, "paths": []}
        if before["id"] != snapshot_id:
            listing = snapshot.listing_of(node, snapshot_id)
            names = [name for name in (*listing["files"], *listing["links"]) if name[0] == "."]
            for name in set(before["paths"]) - set(names):
                with suppress(OSError):
                    (home / "work" / name).unlink()
                    os.removedirs((home / "work" / name).parent)
            snapshot.write_out(node, listing, home / "work")
            disk.write_json(home / "code.json", {"id": snapshot_id, "paths": names})

    async def _run_setup(self, script: str, folder: Path, image: str | None) -> None:
        plan = self._environment.container() if image else None
        if plan:
            await self._engine(plan.start_for_setup(str(folder)))
        await self._wait("`setup`", self._spawn(self._environment.setup_command(script, folder)))
        if plan and image:
            await self._engine([plan.engine, "commit", plan.name, image])
            await asyncio.to_thread(containers.remove, plan.engine, plan.name)

    def _has_image(self, image: str) -> bool:
        argv = [self._environment.container().engine, "image", "inspect", image]
        return subprocess.run(argv, capture_output=True).returncode == 0

    def _log_in(self, registry: str, region: str) -> None:
        from ..aws import registry_password

        engine = self._environment.container().engine
        argv = [engine, "login", "--username", "AWS", "--password-stdin", registry]
        result = subprocess.run(argv, input=registry_password(region), capture_output=True)
        if result.returncode:
            raise RuntimeError(f"cannot log in to {registry}: {result.stderr.decode().strip()}")

    async def _engine(self, argv: list[str]) -> None:
        # Its standard output is only an id.
        quiet = ProcessSpec(
            argv=["sh", "-c", 'exec "$@" >/dev/null', "sh", *argv], env=dict(os.environ)
        )
        await self._wait(f"`{Path(argv[0]).name} {argv[1]}`", self._spawn(quiet))

    async def _step(self, what: str, argv: list[str]) -> None:
        command = self._environment.command(ProcessSpec(argv=argv, env={}))
        await self._wait(what, self._spawn(command))

    async def _wait(self, what: str, process: subprocess.Popen[bytes]) -> None:
        while (code := process.poll()) is None:
            await asyncio.sleep(0.02)
        if code:
            raise StepFailed(what, code if code > 0 else 128 - code)


def protect_from_scale_in(task: Task, protected: bool) -> None:
    """Only where AWS scales the pool in by itself."""
    if task["aws"] and (group := task["aws"]["protect_in_group"]):
        from .. import aws

        aws.protect(task["aws"]["region"], group, task["aws"]["instance_id"], protected)
