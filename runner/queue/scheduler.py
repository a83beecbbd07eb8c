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
    name: str
    pool: str
    slots: int
    free: int
    """0 for a node that is out of reach or on its way out."""
    ready: bool = True
    idle_for: float = 0.0


@dataclass(frozen=True)
class PoolLimits:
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
    job: str
    pool: str
    nodes: tuple[str, ...]


@dataclass
class Decision:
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

    def __init__(self, budget: PoolLimits, machines: Sequence[NodeSlots]) -> None:
        self.budget = budget
        self.machines = machines
        self.size = max(budget.size, len(machines))
        self.headroom = 0 if budget.trouble else max(budget.max_nodes - self.size, 0)
        self.touched: set[str] = set()
        self.held_for: str | None = None
        self._too_large: set[tuple[_Shape, bool]] = set()
        self._kinds: dict[_Kind, list[str]] = defaultdict(list)
        for machine in reversed(machines):  # the oldest are taken first
            self._kinds[machine.ready, machine.slots, machine.free].append(machine.name)
        if not budget.trouble:
            self._add_unborn(self.size - len(machines))

    def _add_unborn(self, count: int) -> None:
        self._kinds[False, self.budget.slots, self.budget.slots] += [""] * count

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
            if now or lacking > self.headroom or (job.slots or 0) > self.budget.slots:
                self._too_large.add(shape)
                return None
            self.size, self.headroom = self.size + lacking, self.headroom - lacking
            self._add_unborn(lacking)
            fitting.append((False, self.budget.slots, self.budget.slots))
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
        self._pop(
            sorted(large_enough, key=lambda kind: kind[1] - kind[2]), job.nodes - self.headroom
        )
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
        timeout = self.budget.idle_timeout
        if timeout is None:
            return []
        spare = [
            machine.name
            for machine in reversed(self.machines)
            if machine.ready
            and machine.free == machine.slots
            and machine.idle_for >= timeout
            and machine.name not in self.touched
        ]
        return spare[: max(len(self.machines) - self.budget.min_nodes, 0)]

    def why_not(self) -> str:
        name, budget = f"pool '{self.budget.name}'", self.budget
        if budget.trouble:
            return f"{name} cannot grow: {budget.trouble}"
        if self.held_for:
            return f"{name} is being kept for job {self.held_for}"
        return f"{name} is busy, and may have only {plural(budget.max_nodes, 'node')}"


def decide(
    jobs: Iterable[WaitingJob], machines: Iterable[NodeSlots], budgets: Iterable[PoolLimits]
) -> Decision:
    by_pool = defaultdict(list)
    for machine in machines:
        by_pool[machine.pool].append(machine)
    rooms = {budget.name: _PoolSlots(budget, by_pool[budget.name]) for budget in budgets}
    decision = Decision()
    for job in sorted(jobs, key=lambda job: (-job.priority, job.created, job.id)):
        _place(job, [rooms[name] for name in job.pools if name in rooms], decision)
    starting = {name for start in decision.starts for name in start.nodes}
    for name, room in rooms.items():
        if room.size > max(room.budget.size, len(room.machines)):
            decision.sizes[name] = room.size
        decision.removals += room.idle()
        unused = (m.name for m in room.machines if m.ready and m.free == m.slots)
        decision.kept += [name for name in unused if name in room.touched and name not in starting]
    return decision


def _place(job: WaitingJob, rooms: Sequence[_PoolSlots], decision: Decision) -> None:
    for room in rooms:
        if names := room.take(job, now=True):
            decision.starts.append(Placement(job.id, room.budget.name, names))
            return
    for room in rooms:
        if room.take(job, now=False):
            decision.booked.append(job.id)
            decision.reasons[job.id] = f"for nodes to boot in pool '{room.budget.name}'"
            return
    reasons = "; ".join(room.why_not() for room in rooms)
    decision.reasons[job.id] = f"for room: {reasons or 'no pool of its queue fits it any more'}"
    any(room.hold(job) for room in rooms)
