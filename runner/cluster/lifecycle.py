"""A stack's life: its status, its size, its deadline and its end."""

from runner.cluster.base import AsyncBase, Base


class AsyncLifecycle(AsyncBase):
    pass


class Lifecycle(Base):
    pass
