from runner.cluster.base import AsyncBase, Base


class AsyncJobs(AsyncBase):
    pass


class Jobs(Base):
    pass
