"""Everyday work on a cluster: copying, logging in, forwarding ports and checking its health."""

from runner.cluster.base import AsyncBase, Base


class AsyncEveryday(AsyncBase):
    pass


class Everyday(Base):
    pass
