"""Which of a rank's processes get TERM, and in what order. Pure.

A script expects the signal once, with its loader workers and its `tee` alive while it saves. So
the program gets it first, and whatever is left gets it once the program has gone.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ..processes import ProcessInfo

_SHELLS = re.compile(r"-?(ba|da|z|k|a)?sh|g?make|xargs")
# They pass the signal on in their own way, to a whole group or with a KILL soon after.
_WRAPPERS = re.compile(
    r"(\S*python[\d.]* (-\S+ )*)?(\S*/)?(uvx?|pixi|poetry|pdm|hatch|conda|(micro)?mamba"
    r"|timeout|time|sudo|flock"
    r"|torchrun|accelerate|deepspeed(\.launcher\.\w+)?|mpirun|mpiexec\S*|prterun|hydra_pmi_proxy"
    r"|torch\.distributed\.(run|launch)|accelerate\.commands\.launch)( |$)"
)
_FILTERS = re.compile(r"tee|cat|z?e?grep|sed|[gm]?awk|ts|tr|cut|head|tail|yes|sleep|gzip|logger")
_HELPERS = re.compile(
    r"pt_data_worker|multiprocessing\.(resource_tracker|forkserver)|torch_shm_manag"
    r"|compile_worker|wandb-(core|service)"
)
_SPAWNED = "multiprocessing.spawn"


class Order(NamedTuple):
    """The processes to signal now, and the shells to pause, lest they run their next line."""

    term: set[int]
    pause: set[int]
    forwarded: set[int]
    """Those to which a shell's own trap passes the signal."""


def is_shell(process: ProcessInfo) -> bool:
    return bool(_SHELLS.fullmatch(process.program))


def is_resource_tracker(process: ProcessInfo) -> bool:
    return "multiprocessing.resource_tracker" in process.command


def programs(processes: Mapping[int, ProcessInfo], roots: Iterable[int]) -> Order:
    """What does the work under these processes, looking through shells and wrappers."""
    children: dict[int, list[ProcessInfo]] = defaultdict(list)
    for each in processes.values():
        children[each.parent].append(each)
    order = Order(set(), set(), set())

    def is_helper(process: ProcessInfo) -> bool:
        return bool(
            _FILTERS.fullmatch(process.program)
            or _HELPERS.search(f"{process.name} {process.command}")
        )

    def handles_term(process: ProcessInfo) -> bool:
        below = (each for each in children[process.pid] if not is_helper(each))
        return (process.catches_term and not is_shell(process)) or any(map(handles_term, below))

    def works(process: ProcessInfo) -> bool:
        below = children[process.pid]
        return any(map(works, below)) if is_shell(process) else not is_helper(process)

    def visit(process: ProcessInfo) -> None:
        working = list(filter(works, children[process.pid]))
        if is_shell(process) and working:
            chosen = _first_of_shell(working)
            if process.traps_term:
                order.term.add(process.pid)
                order.forwarded.update(
                    c.pid for c in chosen if c.in_background and process.forwards_term
                )
                chosen = [each for each in chosen if each.pid not in order.forwarded]
            else:
                order.pause.add(process.pid)
        elif _WRAPPERS.match(process.command) and working:
            chosen = working
        elif not process.catches_term and (handlers := list(filter(handles_term, working))):
            chosen = handlers  # it only started them, as `mp.spawn` does
            if all(_is_independent(each, process) for each in handlers):
                order.pause.add(process.pid)  # a driver, which would start its next run
        else:
            # These ran the script's top level again, so its handler may be meant for them.
            chosen = [each for each in working if _SPAWNED in each.command and each.catches_term]
            order.term.add(process.pid)
            if is_shell(process):  # which runs its trap only once its command has ended
                order.term.update(each.pid for each in children[process.pid] if _is_idle(each))
        for each in chosen:
            visit(each)

    for root in roots:
        visit(processes[root])
    return order


def _is_independent(child: ProcessInfo, parent: ProcessInfo) -> bool:
    """Whether it can go on while its parent is paused."""
    is_worker = child.command == parent.command or "multiprocessing" in child.command
    return not is_worker and child.stdout == parent.stdout


def _is_idle(process: ProcessInfo) -> bool:
    """A short `sleep` is left to end, since under -e its death would end the shell."""
    is_short = re.fullmatch(r"\S*sleep [0-2]?(\.\d+)?s? ?", process.command)
    return process.program in ("sleep", "tail", "cat") and not (is_short or process.in_background)


def _first_of_shell(working: Collection[ProcessInfo]) -> list[ProcessInfo]:
    """Not the readers in a pipeline, nor a server that was started in the background."""
    outputs = {each.stdout for each in working} - {""}
    first = [each for each in working if each.stdin not in outputs] or list(working)
    if all(each.in_background for each in first):
        return first
    return [
        each
        for each in first
        if not each.in_background or (each.catches_term and "python" in each.program)
    ]
