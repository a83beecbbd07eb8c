"""Paid node-hours and waiting time on a bursty trace: our decision beside a polling autoscaler."""

import random
import statistics
from dataclasses import dataclass

from runner.queue.scheduler import WaitingJob
from tests.runner.queue.simulation import Pool, Simulation

TICK = 10
SLOTS, BUDGET, BOOT, IDLE, POLL = 4, 16, 180, 900, 300


@dataclass(frozen=True)
class Arrival:
    at: int
    seconds: int
    slots: int


def bursty_day(seed: int, shared_nodes: bool) -> list[Arrival]:
    """Eight bursts of 5 to 30 jobs, each job 5 to 40 minutes long."""
    chance = random.Random(seed)
    arrivals = []
    for start in sorted(chance.randrange(0, 86400, TICK) for _ in range(8)):
        slots = chance.choice([1, 1, 2, SLOTS]) if shared_nodes else SLOTS
        for _ in range(chance.randint(5, 30)):
            arrivals.append(Arrival(start, chance.randrange(300, 2400, TICK), slots))
    return arrivals


def ours(arrivals: list[Arrival]) -> tuple[float, list[float]]:
    world = Simulation({"pool": Pool(SLOTS, BUDGET, idle_timeout=IDLE, boot_time=BOOT)})
    coming = list(enumerate(arrivals))
    while coming or world.waiting or world.nodes:
        while coming and coming[0][1].at <= world.now:
            number, job = coming.pop(0)
            world.submit(WaitingJob(str(number), ("pool",), 1, job.slots, 0, job.at), job.seconds)
        world.step(TICK)
    return world.node_time, [world.started[str(n)] - job.at for n, job in enumerate(arrivals)]


def baseline(arrivals: list[Arrival]) -> tuple[float, list[float]]:
    """Every five minutes it starts a machine per waiting job, and stops those idle for too long.

    A machine runs one job at a time, and takes the next as soon as it is free.
    """
    free_at: list[int] = []
    coming, waiting = list(arrivals), list[Arrival]()
    now, paid, waits = 0, 0.0, list[float]()
    while coming or waiting or free_at:
        while coming and coming[0].at <= now:
            waiting.append(coming.pop(0))
        now += TICK
        paid += len(free_at) * TICK
        for machine, at in enumerate(free_at):
            if waiting and at <= now:
                job = waiting.pop(0)
                free_at[machine] = now + job.seconds
                waits.append(now - job.at)
        if now % POLL == 0:
            free_at = [at for at in free_at if now - at < IDLE]
            free_at += [now + BOOT] * min(len(waiting), BUDGET - len(free_at))
    return paid, waits


def main() -> None:
    for label, shared_nodes in (("whole-node jobs", False), ("jobs of 1, 2 or 4 slots", True)):
        days = [bursty_day(seed, shared_nodes) for seed in range(10)]
        figures = []
        for policy in (ours, baseline):
            paid, waits = zip(*map(policy, days), strict=True)
            mean_wait = statistics.mean(wait for day in waits for wait in day)
            figures.append((statistics.mean(paid) / 3600, mean_wait / 60))
        (hours, wait), (their_hours, their_wait) = figures
        print(
            f"Bursty day, {label}: {hours:.1f} node-hours against {their_hours:.1f} "
            f"({hours / their_hours:.2f} x); mean wait {wait:.1f} min against {their_wait:.1f} "
            f"({wait / their_wait:.2f} x)"
        )


if __name__ == "__main__":
    main()
