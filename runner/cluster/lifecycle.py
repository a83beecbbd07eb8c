"""A stack's life: its status, its size, its deadline and its end."""

from runner.cluster.base import AsyncBase, Base
from runner.concurrency import blocking
from runner.stack.status import Status, status_of


class AsyncLifecycle(AsyncBase):
    async def status(self) -> Status:
        """Nodes, pools, time left and cost. It connects to no node."""
        return await status_of(self._source, self._progress)


class Lifecycle(Base):
    status = blocking(AsyncLifecycle.status)
