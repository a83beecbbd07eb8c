"""A verdict, and a set of stacks, in words. Pure."""

import re
import signal
from collections.abc import Iterable, Mapping
from itertools import groupby

from runner.domain.records import Failure, Outcome, Verdict
from runner.text import plural

_FRAMES_SHOWN = 12
_WHAT_HAPPENED = {
    "exception": "{who} raised an exception",
    "exit": "{who} exited with status {code}",
    "host_oom": "{who} ran out of host memory",
    "gpu_oom": "{who} ran out of GPU memory",
    "signal": "{who} was killed by {signal}",
    "disk_full": "the disk is full for {who}",
    "setup": "setup failed on {node}",
    "launcher": "the launcher failed on {node}",
    "hang": "it hung",
    "timeout": "it reached its timeout",
    "deadline": "the stack reached its deadline",
    "spot_reclaim": "AWS reclaimed the spot node {node}",
    "node_lost": "the node {node} was lost",
    "shutdown": "the node {node} was shut down",
    "supervisor": "Muster's supervisor died on {node}",
    "store": "the results on {node} could not be moved to or from the store",
    "cancelled": "it was cancelled",
}
_ADVICE = {
    "host_oom": "Use fewer data loader workers or processes per node, or a larger instance type.",
    "launcher": "If the node lacks it, install it in `setup`, switch it on with `activate`, or "
    "use `--launcher env`, which needs nothing.",
    "gpu_oom": "Use a smaller batch, or shard the model.",
    "disk_full": "Keep fewer checkpoints, use $MUSTER_SCRATCH_DIR, or raise the pool's `disk.gb`.",
    "deadline": "Go on with `launch --resume {id}` on a new stack. `extend` postpones a deadline.",
    "timeout": "Go on with `launch --resume {id}`.",
    "spot_reclaim": "Set `restarts` to recover from this, or go on with `launch --resume {id}`.",
    "node_lost": "Set `restarts` to recover from this, or go on with `launch --resume {id}`.",
}


def ranks_text(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2, 5`."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda p: p[1] - p[0])
    ]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ordered) > 1)} {spans}"


def headline(failure: Failure) -> str:
    who = failure.node if failure.rank is None else f"rank {failure.rank} on {failure.node}"
    names = {int(each): each.name for each in signal.Signals}
    # Past 15 the numbers differ between the node's system and ours.
    name = (
        names.get(failure.signal or 0)
        if failure.signal in (1, 2, 3, 4, 6, 8, 9, 11, 13, 15)
        else None
    )
    return _WHAT_HAPPENED[failure.cause].format(
        who=who,
        node=failure.node,
        code=failure.exit_code,
        signal=name or f"signal {failure.signal}",
    )


def details(verdict: Verdict) -> list[str]:
    assert verdict.failure
    lines = [f"  {line}" for line in _short_paths(verdict.failure.excerpt).splitlines()]
    if verdict.failure.cause == "hang":
        lines += describe_stacks(verdict.stacks).splitlines()
    for other in verdict.others:
        lines.append(
            f"Then {headline(other)}" + (f": {other.excerpt.strip()}" if other.excerpt else ".")
        )
    if verdict.followers:
        lines.append(f"{ranks_text(verdict.followers).capitalize()} ended only because of that.")
    return lines


def describe(outcome: Outcome) -> str:
    tries = f" after {plural(outcome.attempts, 'attempt')}" if outcome.attempts > 1 else ""
    if outcome.failure is None:
        lines = [
            f"Job {outcome.id} {'succeeded' if outcome.succeeded else 'was cancelled'}{tries}."
        ]
    else:
        lines = [f"Job {outcome.id} failed{tries}: {headline(outcome.failure)}.", *details(outcome)]
        if advice := _ADVICE.get(outcome.failure.cause):
            lines.append(advice.format(id=outcome.id))
    return "\n".join([*lines, *(f"warning: {text}" for text in outcome.warnings)])


def main_frames(dump: str) -> tuple[str, ...]:
    """The main thread's frames, outermost first. faulthandler prints that thread last."""
    thread = re.split(r"^(?:Current thread|Thread) 0x.*$", dump, flags=re.M)[-1]
    frames = [line.strip() for line in thread.splitlines() if line.strip().startswith("File ")]
    return tuple(map(_short_paths, reversed(frames)))


def _short_paths(traceback: str) -> str:
    """The user's files as they know them. Each node has them in a different, long folder."""
    return re.sub(r'(?<=File ")[^"\n]*/\.muster/nodes/[^"\n]*?/jobs/[^/"]+/work/', "", traceback)


def describe_stacks(stacks: Mapping[int, str]) -> str:
    """Ranks with the same stack are shown once, and the odd ones out come first."""
    if not stacks:
        return "No rank has a Python stack to show."
    alike: dict[tuple[str, ...], list[int]] = {}
    for rank in sorted(stacks):
        alike.setdefault(main_frames(stacks[rank]), []).append(rank)
    groups = sorted(alike.items(), key=lambda item: (len(item[1]), _in_collective(item[0])))
    # In a tie, the one that is not waiting for the others is holding them up.
    weights = [(len(ranks), _in_collective(frames)) for frames, ranks in groups]
    lines = []
    for (frames, ranks), weight in zip(groups, weights, strict=True):
        odd = " (the odd one out)" if weight < weights[-1] else ""
        lines.append(f"{ranks_text(ranks).capitalize()}{odd}:")
        lines += [f"  {frame}" for frame in frames[-_FRAMES_SHOWN:]] or ["  gave no stack"]
    return "\n".join(lines)


def _in_collective(frames: tuple[str, ...]) -> bool:
    return any("distributed_c10d.py" in frame or "/distributed.py" in frame for frame in frames)
