"""A cluster's hardware, as a resource spec."""

from runner.cluster.base import AsyncBase, Base


class AsyncDescribing(AsyncBase):
    pass


class Describing(Base):
    pass
