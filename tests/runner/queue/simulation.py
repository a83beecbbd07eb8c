"""A toy cloud driven by the real decision function, which checks the rules at every step."""

from dataclasses import dataclass, field

from runner.queue.scheduler import NodeSlots, PoolLimits, decide


@dataclass
class Pool:
    slots: int
    max_nodes: int
    min_nodes: int = 0
    idle_timeout: float = 3
    boot_time: float = 2
    trouble: str | None = None
    size: int = 0


@dataclass
class Node:
    pool: str
    ready_at: float
    idle_since: float
    claims: dict = field(default_factory=dict)


class Simulation:
    def __init__(self, pools):
        self.pools, self.nodes, self.now, self._born = pools, {}, 0, 0
        self.waiting, self.running, self.started = {}, {}, {}
        self.node_time = 0

    def submit(self, job, duration):
        self.waiting[job.id] = (job, duration)

    def free(self, node):
        return self.pools[node.pool].slots - sum(node.claims.values())

    def lose(self, name):
        """The pool replaces it, and its jobs go back in the queue."""
        for job_id in list(self.nodes[name].claims):
            job, duration, _ = self.running[job_id]
            self._end(job_id)
            del self.started[job_id]
            self.waiting[job_id] = (job, duration)
        del self.nodes[name]

    def step(self, seconds=1):
        self.now += seconds
        self.node_time += len(self.nodes) * seconds
        for job_id in [each for each, (_, _, end) in self.running.items() if end <= self.now]:
            self._end(job_id)
        decision = decide(
            [job for job, _ in self.waiting.values()],
            [
                NodeSlots(
                    name,
                    n.pool,
                    self.pools[n.pool].slots,
                    self.free(n),
                    n.ready_at <= self.now,
                    self.now - n.idle_since,
                )
                for name, n in self.nodes.items()
            ],
            [
                PoolLimits(
                    name, p.slots, p.size, p.max_nodes, p.min_nodes, p.idle_timeout, p.trouble
                )
                for name, p in self.pools.items()
            ],
        )
        assert (
            decision.reasons.keys() | {start.job for start in decision.starts}
            == self.waiting.keys()
        )
        for start in decision.starts:
            self._start(start)
        for name in decision.removals:
            self._remove(name)
        for name, size in decision.sizes.items():
            assert self.pools[name].size < size
            assert not self.pools[name].trouble
            self.pools[name].size = size
        self._launch()
        return decision

    def _start(self, start):
        job, duration = self.waiting.pop(start.job)
        assert start.job not in self.started
        assert start.pool in job.pools
        assert len(set(start.nodes)) == job.nodes
        for node in map(self.nodes.get, start.nodes):
            need = job.slots or self.pools[node.pool].slots
            assert (node.pool, node.ready_at <= self.now, self.free(node) >= need) == (
                start.pool,
                True,
                True,
            )
            node.claims[job.id] = need
        self.started[job.id] = self.now
        self.running[job.id] = (job, duration, self.now + duration)

    def _end(self, job_id):
        del self.running[job_id]
        for node in self.nodes.values():
            if node.claims.pop(job_id, None):
                node.idle_since = self.now

    def _remove(self, name):
        node = self.nodes.pop(name)
        pool = self.pools[node.pool]
        assert not node.claims
        assert self.now - node.idle_since >= pool.idle_timeout
        pool.size -= 1
        assert pool.size >= pool.min_nodes

    def _launch(self):
        for name, pool in self.pools.items():
            assert pool.size <= pool.max_nodes
            have = sum(node.pool == name for node in self.nodes.values())
            for _ in range(0 if pool.trouble else pool.size - have):
                self._born += 1
                ready = self.now + pool.boot_time
                self.nodes[f"{name}-{self._born}"] = Node(name, ready, ready)
