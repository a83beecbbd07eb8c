"""A stack's life: its plan, its start, its status, its size, its deadline and its end."""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from contextlib import closing
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

from infra.model.paths import PathLike
from runner.backends.aws import access
from runner.backends.aws.access import Allowed, Span
from runner.cluster.base import AsyncBase, Base
from runner.concurrency import LoopThread, blocking
from runner.domain.status import Status, status_of
from runner.progress import Progress
from runner.pulumi_cli.project import PulumiProject

if TYPE_CHECKING:
    from infra.model.plan import Plan
    from runner.pulumi_cli.config import Config
    from runner.stack.down import Teardown
    from runner.stack.plan import LocalPlan
    from runner.stack.scale import Scaled
    from runner.stack.up import Up

Opened = TypeVar("Opened", bound=AsyncBase)


class Opening(Generic[Opened]):
    """A cluster on its way up: `await` it, or use it in `async with`."""

    def __init__(self, start: Callable[[], Coroutine[Any, Any, Opened]]) -> None:
        self._start = start

    def __await__(self) -> Generator[Any, None, Opened]:
        return self._start().__await__()

    async def __aenter__(self) -> Opened:
        self._cluster = await self
        return self._cluster

    async def __aexit__(self, *_: object) -> None:
        await self._cluster.close()


class AsyncLifecycle(AsyncBase):
    _made_by: "Up | None" = None

    @staticmethod
    async def plan(
        stack: str | None = None,
        config: "Config | PathLike | None" = None,
        *,
        project_dir: PathLike | None = None,
    ) -> "Plan | LocalPlan":
        """What `up` would make and cost. `config` is a mapping or a file. It writes nothing."""
        from runner.stack.plan import plan

        return await plan(stack, config, project_dir)

    @classmethod
    def up(
        cls,
        stack: str | None = None,
        config: "Config | None" = None,
        *,
        ephemeral: bool = False,
        wait: Span | None = None,
        project_dir: PathLike | None = None,
        progress: Progress | None = None,
    ) -> Opening[Self]:
        """Makes or updates the stack, and returns once its nodes have booted.

        `config` replaces the `muster:` keys of the stack's file. Each zone, type and market is
        tried once, or again and again for `wait`. An `ephemeral` stack is destroyed when the
        cluster is closed, and also if it fails or is interrupted on its way up.
        """

        async def start() -> Self:
            from runner.stack.up import Up

            project, timeout = (
                PulumiProject(project_dir),
                None if wait is None else access.seconds_in(wait),
            )
            name = await asyncio.to_thread(project.named, stack)
            up = Up(project, name, progress or Progress(), ephemeral)
            try:
                cluster = cls(await up.run(config, timeout), progress)
            except BaseException:
                await up.undo()
                raise
            cluster._made_by = up
            return cluster

        return Opening(start)

    @staticmethod
    async def down(
        stack: str | None,
        *,
        force: bool = False,
        project_dir: PathLike | None = None,
        progress: Progress | None = None,
    ) -> "Teardown":
        """Destroys a stack, which need not be fully up, and checks that AWS has none of it left.

        It refuses while jobs run. `force` stops them first, and waits for their results.
        """
        from runner.stack.down import tear_down

        project = PulumiProject(project_dir)
        name = await asyncio.to_thread(project.named, stack)
        return await tear_down(project, name, force, progress or Progress())

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            if self._made_by:
                await self._made_by.undo()

    async def status(self) -> Status:
        """Nodes, pools, time left and cost. It connects to no node."""
        return await status_of(self._backend, self._progress)

    async def scale(
        self, count: int, pool: str | None = None, *, wait: Span | None = None, force: bool = False
    ) -> "Scaled":
        """Resizes a pool and waits for it to boot. It never removes a node that runs a job.

        `wait` keeps asking after AWS refuses. `force` also removes nodes that do not answer.
        """
        from runner.stack.scale import scale

        timeout = None if wait is None else access.seconds_in(wait)
        return await scale(self._client, count, pool, timeout, force)

    async def extend(self, by: Span) -> datetime:
        """Postpones the deadline, and returns the new one."""
        return await access.extend(self._backend, by)

    async def allow(self, address: str | None = None, duration: Span = "12h") -> Allowed:
        """Opens SSH for a while to an address or range, by default your own."""
        return await access.allow(self._backend, address, duration, self._progress)


class Lifecycle(Base):
    @staticmethod
    def plan(
        stack: str | None = None,
        config: "Config | PathLike | None" = None,
        *,
        project_dir: PathLike | None = None,
    ) -> "Plan | LocalPlan":
        """What `up` would make and cost. `config` is a mapping or a file. It writes nothing."""
        with closing(LoopThread()) as loop:
            return loop.run(AsyncLifecycle.plan(stack, config, project_dir=project_dir))

    @classmethod
    def up(
        cls,
        stack: str | None = None,
        config: "Config | None" = None,
        *,
        ephemeral: bool = False,
        wait: Span | None = None,
        project_dir: PathLike | None = None,
        progress: Progress | None = None,
    ) -> Self:
        """Makes or updates the stack, and returns once its nodes have booted.

        `config` replaces the `muster:` keys of the stack's file. Each zone, type and market is
        tried once, or again and again for `wait`. An `ephemeral` stack is destroyed when the
        cluster is closed, and also if it fails or is interrupted on its way up.
        """
        opening = cast(type[AsyncLifecycle], cls._async_class).up(
            stack,
            config,
            ephemeral=ephemeral,
            wait=wait,
            project_dir=project_dir,
            progress=progress,
        )
        loop, opened = LoopThread(), []

        async def start() -> None:
            opened.append(await opening)

        try:
            loop.run(start())
        except BaseException:
            with closing(loop):
                for cluster in opened:  # the interrupt came just as it was ready
                    loop.run(cluster.close())
            raise
        return cls(opened[0], loop)

    @staticmethod
    def down(
        stack: str | None,
        *,
        force: bool = False,
        project_dir: PathLike | None = None,
        progress: Progress | None = None,
    ) -> "Teardown":
        """Destroys a stack, which need not be fully up, and checks that AWS has none of it left.

        It refuses while jobs run. `force` stops them first, and waits for their results.
        """
        with closing(LoopThread()) as loop:
            return loop.run(
                AsyncLifecycle.down(stack, force=force, project_dir=project_dir, progress=progress)
            )

    status = blocking(AsyncLifecycle.status)
    scale = blocking(AsyncLifecycle.scale)
    extend = blocking(AsyncLifecycle.extend)
    allow = blocking(AsyncLifecycle.allow)
