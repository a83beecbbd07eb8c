"""Which waiting jobs start where, how large each pool should be, and which nodes leave. Pure.

Jobs are taken by priority, then by age. Each one, trying its pools in order of preference:

1. starts, if enough ready nodes of one pool have the slots free;
2. else books nodes that are booting, or that the pool may still add;
3. else waits. The first to wait in a pool holds nodes there, so later jobs cannot starve it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from runner.text import plural


@dataclass(frozen=True)
class WaitingJob:
    """A queued job, as far as the scheduler needs to know it."""

    id: str
    pools: tuple[str, ...]
    """Those that could ever fit it, most preferred first."""
    nodes: int = 1
    slots: int | None = None
    """On each node. None for whole nodes."""
    priority: int = 0
    created: float = 0.0


@dataclass(frozen=True)
class NodeSlots:
    """A node's slots, and how many of them are free."""

    name: str
    pool: str
    slots: int
    free: int
    """0 for a node that is out of reach or on its way out."""
    ready: bool = True
    idle_for: float = 0.0


@dataclass(frozen=True)
class PoolLimits:
    """A pool's size, and how far it may grow and shrink."""

    name: str
    slots: int
    """Of a new node."""
    size: int
    """The nodes asked for, some of which may not exist yet."""
    max_nodes: int
    min_nodes: int = 0
    idle_timeout: float | None = None
    trouble: str | None = None
    """Why it cannot grow for now."""


@dataclass(frozen=True)
class Placement:
    """The nodes on which a job is to start."""

    job: str
    pool: str
    nodes: tuple[str, ...]


@dataclass
class Decision:
    """What the controller is to do in one round."""

    starts: list[Placement] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    """Only for pools that are to grow."""
    removals: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    """Idle nodes that a waiting job counts on."""
    booked: list[str] = field(default_factory=list)
    """The jobs for which nodes are on their way."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Job → why it waits, to follow the word `waiting`."""


_Kind = tuple[bool, int, int]
"""Whether a node is ready, its slots, and how many of them are free."""
_Shape = tuple[int, int | None]


class _PoolSlots:
    """What is left of one pool as the jobs take from it. Like nodes are kept together."""

    def __init__(self, limits: PoolLimits, nodes: Sequence[NodeSlots]) -> None:
        self.limits = limits
        self.nodes = nodes
        self.size = max(limits.size, len(nodes))
        self.headroom = 0 if limits.trouble else max(limits.max_nodes - self.size, 0)
        self.touched: set[str] = set()
        self.held_for: str | None = None
        self._too_large: set[tuple[_Shape, bool]] = set()
        self._kinds: dict[_Kind, list[str]] = defaultdict(list)
        for node in reversed(nodes):  # the oldest are taken first
            self._kinds[node.ready, node.slots, node.free].append(node.name)
        if not limits.trouble:
            self._add_pending(self.size - len(nodes))

    def _add_pending(self, count: int) -> None:
        self._kinds[False, self.limits.slots, self.limits.slots] += [""] * count

    def take(self, job: WaitingJob, now: bool) -> tuple[str, ...] | None:
        """With `now`, from ready nodes only. The fullest go first, to leave others whole."""
        shape = ((job.nodes, job.slots), now)
        if shape in self._too_large:
            return None
        fitting = [
            kind
            for kind, names in self._kinds.items()
            if names and (kind[0] or not now) and kind[2] >= (job.slots or kind[1])
        ]
        lacking = job.nodes - sum(len(self._kinds[kind]) for kind in fitting)
        if lacking > 0:
            if now or lacking > self.headroom or (job.slots or 0) > self.limits.slots:
                self._too_large.add(shape)
                return None
            self.size, self.headroom = self.size + lacking, self.headroom - lacking
            self._add_pending(lacking)
            fitting.append((False, self.limits.slots, self.limits.slots))
        fitting.sort(key=lambda kind: (not kind[0], kind[2]))
        chosen = self._pop(fitting, job.nodes)
        for (ready, slots, free), name in chosen:
            self._kinds[ready, slots, free - (job.slots or slots)].append(name)
        return tuple(name for _, name in chosen)

    def hold(self, job: WaitingJob) -> bool:
        """Sets aside the budget, and the emptiest nodes, that the job will need."""
        large_enough = [kind for kind in self._kinds if kind[1] >= (job.slots or 0)]
        within_reach = self.headroom + sum(len(self._kinds[kind]) for kind in large_enough)
        if self.held_for or within_reach < job.nodes:
            return False
        self.held_for = job.id
        emptiest_first = sorted(large_enough, key=lambda kind: kind[1] - kind[2])
        self._pop(emptiest_first, job.nodes - self.headroom)
        self.headroom = 0
        return True

    def _pop(self, kinds: Iterable[_Kind], count: int) -> list[tuple[_Kind, str]]:
        chosen: list[tuple[_Kind, str]] = []
        for kind in kinds:
            while len(chosen) < count and self._kinds[kind]:
                chosen.append((kind, self._kinds[kind].pop()))
        self.touched.update(name for _, name in chosen)
        return chosen

    def idle(self) -> list[str]:
        timeout = self.limits.idle_timeout
        if timeout is None:
            return []
        unused = (node for node in reversed(self.nodes) if node.ready and node.free == node.slots)
        spare = [n.name for n in unused if n.idle_for >= timeout and n.name not in self.touched]
        return spare[: max(len(self.nodes) - self.limits.min_nodes, 0)]

    def why_not(self) -> str:
        name, limits = f"pool '{self.limits.name}'", self.limits
        if limits.trouble:
            return f"{name} cannot grow: {limits.trouble}"
        if self.held_for:
            return f"{name} is being kept for job {self.held_for}"
        return f"{name} is busy, and may have only {plural(limits.max_nodes, 'node')}"


def decide(
    jobs: Iterable[WaitingJob], nodes: Iterable[NodeSlots], pool_limits: Iterable[PoolLimits]
) -> Decision:
    by_pool = defaultdict(list)
    for node in nodes:
        by_pool[node.pool].append(node)
    pools = {limits.name: _PoolSlots(limits, by_pool[limits.name]) for limits in pool_limits}
    decision = Decision()
    for job in sorted(jobs, key=lambda job: (-job.priority, job.created, job.id)):
        _place(job, [pools[name] for name in job.pools if name in pools], decision)
    starting = {name for start in decision.starts for name in start.nodes}
    for name, pool in pools.items():
        if pool.size > max(pool.limits.size, len(pool.nodes)):
            decision.sizes[name] = pool.size
        decision.removals += pool.idle()
        unused = (m.name for m in pool.nodes if m.ready and m.free == m.slots)
        decision.kept += [name for name in unused if name in pool.touched and name not in starting]
    return decision


def _place(job: WaitingJob, pools: Sequence[_PoolSlots], decision: Decision) -> None:
    for pool in pools:
        if names := pool.take(job, now=True):
            decision.starts.append(Placement(job.id, pool.limits.name, names))
            return
    for pool in pools:
        if pool.take(job, now=False):
            decision.booked.append(job.id)
            decision.reasons[job.id] = f"for nodes to boot in pool '{pool.limits.name}'"
            return
    reasons = "; ".join(pool.why_not() for pool in pools)
    decision.reasons[job.id] = f"for room: {reasons or 'no pool of its queue fits it any more'}"
    any(pool.hold(job) for pool in pools)
