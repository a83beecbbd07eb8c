"""`up`: Pulumi's, and then nodes that have booted."""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from infra.model.config import StackConfig
from infra.model.errors import BadInput, ClusterError
from runner.backends.open import open_stack
from runner.domain.backend import Backend, StackBackend
from runner.progress import Progress
from runner.pulumi_cli import operations
from runner.pulumi_cli.config import Config, StackSettings, write_config
from runner.pulumi_cli.operations import StackState
from runner.pulumi_cli.project import PulumiProject
from runner.remote.client import ClusterClient
from runner.remote.drain import drain, undrain
from runner.stack.down import tear_down
from runner.stack.scale import shrink
from runner.text import join_names

if TYPE_CHECKING:
    from runner.backends.aws.provision import Hunt


@dataclass
class Up:
    project: PulumiProject
    stack: str
    progress: Progress
    ephemeral: bool = False
    _begun: bool = field(default=False, init=False)
    _created: bool = field(default=False, init=False)
    _file_before: bytes | None = field(default=None, init=False)

    async def run(self, config: Config | None, wait: float | None) -> Backend:
        """All that can be refused is refused before the stack or its file is touched."""
        project, stack = self.project, self.stack
        chosen = await asyncio.to_thread(StackSettings.of_stack, project, stack, config)
        state = await asyncio.to_thread(StackState.find, project, stack)
        if self.ephemeral and state and (state.ids or state.interrupted):
            raise BadInput(
                f"Stack '{stack}' is in use, and an ephemeral cluster is destroyed at its end.",
                f"Choose another name, or run `down --stack {stack}` first.",
            )
        if state and state.cluster and state.cluster.get("backend") != chosen.config.backend:
            raise BadInput(
                f"backend: stack '{stack}' is up on {state.cluster.get('backend')}.",
                f"Run `down --stack {stack}` before changing it.",
            )
        hunt: Hunt | None = None
        if chosen.config.backend == "aws":
            from runner.backends.aws import provision
            from runner.backends.aws import provision as hunting

            aws = provision.AwsStack(chosen, project.name, stack, state)
            hunt = hunting.Hunt(self, aws, await aws.plan(), wait)
        file = project.stack_file(stack)
        self._file_before, self._begun = file.read_bytes() if file.exists() else None, True
        if config is not None:
            write_config(project, stack, config, chosen.config)
        if state is None:
            self._created = True
            project.create_stack(stack)  # on this thread, so that `undo` cannot overtake it
        before = await self.open() if state and state.cluster else None
        async with self._making_room(before, chosen.config, hunt.group_names if hunt else ()):
            if hunt:
                return await hunt.run(before)
            await self.pulumi_up()
        backend = await self.open()
        for name, pool in backend.pools.items():
            await backend.acquire(name, pool.nodes, self.progress)
        await self.booted(backend)
        return backend

    async def pulumi_up(self, env: Mapping[str, str] | None = None) -> None:
        await operations.operate(self.project, self.stack, self.progress, "up", env=env)

    async def open(self) -> Backend:
        return await asyncio.to_thread(open_stack, self.stack, self.project.root)

    @asynccontextmanager
    async def client(self, backend: Backend) -> AsyncIterator[ClusterClient]:
        client = ClusterClient(backend, self.progress)
        try:
            yield client
        finally:
            await client.close()

    async def booted(self, backend: Backend) -> None:
        async with self.client(backend) as client:
            await client.ready(await backend.nodes())

    @asynccontextmanager
    async def _making_room(
        self, backend: Backend | None, config: StackConfig, groups: Collection[str]
    ) -> AsyncIterator[None]:
        """Pulumi and AWS know nothing of jobs, so the nodes that an edit costs are chosen here."""
        if not isinstance(backend, StackBackend):
            yield
            return
        async with self.client(backend) as client:
            doomed = [
                node
                for node in await backend.nodes()
                if node.pool not in config.pools
                or (node.group and node.group not in groups)
                or (config.pools[node.pool].provision == "asg")
                != backend.pools[node.pool].resizable
            ]
            drained = await drain(client, doomed)
            try:
                if drained.busy:
                    raise ClusterError(
                        f"The new config removes {join_names(list(drained.busy))}, where jobs run: "
                        f"{join_names(drained.jobs)}.",
                        f"Wait for them, or `cancel {backend.flags} JOB`.",
                    )
                sizes, staying = await backend.sizes(), backend.pools.keys() & config.pools.keys()
                for name in sorted(staying - {node.pool for node in doomed}):
                    old, new = backend.pools[name], config.pools[name]
                    size = max(new.maximum if new.nodes == old.nodes else new.nodes, old.min_nodes)
                    if old.resizable and size < sizes[name]:
                        await shrink(client, name, size)
                yield
            except BaseException:
                await undrain(client, drained.idle)
                raise

    async def undo(self) -> None:
        """Destroys an ephemeral stack, and leaves the project as it was found."""
        if not (self.ephemeral and self._begun):
            return
        self._begun = False
        if await asyncio.to_thread(StackState.find, self.project, self.stack):
            await tear_down(self.project, self.stack, True, self.progress)
            if self._created:
                await asyncio.to_thread(self.project.remove_stack, self.stack)
        file = self.project.stack_file(self.stack)
        if self._file_before is None:
            file.unlink(missing_ok=True)
        else:
            file.write_bytes(self._file_before)
