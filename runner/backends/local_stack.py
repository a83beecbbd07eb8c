"""Making and removing a `local` stack."""

from contextlib import suppress

from infra.model.config import StackConfig
from infra.model.errors import MusterError
from infra.model.plan import LocalPlan, LocalPoolPlan
from runner.backends.local import LocalBackend
from runner.backends.provision import Cleanup, Provisioner, wait_booted
from runner.domain.backend import Backend
from runner.domain.node import Node
from runner.progress import Progress
from runner.pulumi_cli.operations import operate
from runner.pulumi_cli.project import PulumiProject, short_name


class LocalProvisioner(Provisioner):
    """Starts a stack's SSH servers on this machine."""

    def __init__(self, config: StackConfig, stack: str) -> None:
        self._config, self._stack = config, stack

    async def plan(self) -> LocalPlan:
        pools = {
            name: LocalPoolPlan(nodes=pool.nodes, min_nodes=pool.min_nodes, max_nodes=pool.maximum)
            for name, pool in sorted(self._config.pools.items())
        }
        return LocalPlan(stack=short_name(self._stack), pools=pools)

    async def open(self, project: PulumiProject) -> Backend:
        return await LocalBackend.open(project, self._stack)

    async def provision(
        self, project: PulumiProject, wait: float | None, progress: Progress, ephemeral: bool
    ) -> Backend:
        await operate(project, self._stack, progress, "up")
        backend = await self.open(project)
        for name, pool in backend.pools.items():
            await backend.acquire(name, pool.nodes, progress)
        await wait_booted(backend, progress)
        return backend


class LocalCleanup(Cleanup):
    """Removes the secrets of a `local` stack's unfinished jobs, which are files on this machine."""

    async def nodes(self, backend: Backend) -> list[Node]:
        with suppress(MusterError):  # a stack whose folder is lost has no nodes
            return await backend.nodes()
        return []

    async def finish(self, backend: Backend | None) -> None:
        if backend:
            for job_id in backend.store.folders("jobs/"):
                backend.vault.forget(job_id, backend.identity)
