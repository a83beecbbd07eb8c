"""`AsyncCluster`, and `Cluster`, which is the same with blocking calls."""

import os
from pathlib import Path
from typing import Self

from infra.model.paths import PathLike
from runner.backends.hosts import HostsBackend
from runner.backends.open import open_stack
from runner.backends.store_only import StoreOnlyBackend
from runner.cluster.describing import AsyncDescribing, Describing
from runner.cluster.everyday import AsyncEveryday, Everyday
from runner.cluster.lifecycle import AsyncLifecycle, Lifecycle
from runner.cluster.queueing import AsyncQueueing, Queueing
from runner.progress import Progress


class AsyncCluster(AsyncQueueing, AsyncLifecycle, AsyncEveryday, AsyncDescribing):
    """Leaving it closes our connections. Jobs and machines go on."""

    @classmethod
    def from_stack(
        cls,
        stack: str | None = None,
        *,
        project_dir: PathLike | None = None,
        results_only: bool = False,
        progress: Progress | None = None,
    ) -> Self:
        """Pulumi's selected stack by default. `results_only` also opens one that was destroyed."""
        return cls(open_stack(stack, project_dir, results_only), progress)

    @classmethod
    def from_hosts(
        cls, path: PathLike, *, ssh_config: PathLike | None = None, progress: Progress | None = None
    ) -> Self:
        config = Path(ssh_config) if ssh_config else None
        return cls(HostsBackend(Path(path), config, progress or Progress()), progress)

    @classmethod
    def from_store(cls, url: PathLike, *, progress: Progress | None = None) -> Self:
        """The jobs in a store, with no stack and no SSH."""
        return cls(StoreOnlyBackend.of_store(os.fspath(url)), progress)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Cluster(Queueing, Lifecycle, Everyday, Describing):
    """Leaving it closes our connections. Jobs and machines go on."""

    _async_class = AsyncCluster

    @classmethod
    def from_stack(
        cls,
        stack: str | None = None,
        *,
        project_dir: PathLike | None = None,
        results_only: bool = False,
        progress: Progress | None = None,
    ) -> Self:
        """Pulumi's selected stack by default. `results_only` also opens one that was destroyed."""
        return cls(AsyncCluster(open_stack(stack, project_dir, results_only), progress))

    @classmethod
    def from_hosts(
        cls, path: PathLike, *, ssh_config: PathLike | None = None, progress: Progress | None = None
    ) -> Self:
        return cls(AsyncCluster.from_hosts(path, ssh_config=ssh_config, progress=progress))

    @classmethod
    def from_store(cls, url: PathLike, *, progress: Progress | None = None) -> Self:
        """The jobs in a store, with no stack and no SSH."""
        return cls(AsyncCluster.from_store(url, progress=progress))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
