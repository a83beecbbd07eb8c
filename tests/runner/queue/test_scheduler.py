import random

import pytest

from runner.queue.scheduler import NodeSlots, Placement, PoolLimits, WaitingJob, decide
from tests.runner.queue.simulation import Pool, Simulation

BOTH = ("spot", "backup")


def budgets(spot=0, backup=0, **spot_keys):
    return [
        PoolLimits("spot", 4, spot, 3, idle_timeout=60, **spot_keys),
        PoolLimits("backup", 4, backup, 3),
    ]


def test_an_idle_node_in_a_later_pool_beats_a_new_one_in_the_first():
    decision = decide([WaitingJob("a", BOTH)], [NodeSlots("b0", "backup", 4, 4)], budgets(backup=1))
    assert (decision.starts, decision.sizes) == ([Placement("a", "backup", ("b0",))], {})


def test_booting_and_unborn_nodes_are_supply_and_small_jobs_share_one():
    jobs = [WaitingJob(str(n), BOTH, slots=1) for n in range(9)]
    decision = decide(jobs, [NodeSlots("s0", "spot", 4, 4, ready=False)], budgets(spot=2))
    assert (decision.starts, decision.sizes) == ([], {"spot": 3})


def test_a_job_is_never_split_over_pools():
    machines = [NodeSlots("s0", "spot", 4, 4), NodeSlots("b0", "backup", 4, 4)]
    decision = decide([WaitingJob("a", BOTH, nodes=2)], machines, budgets(1, 1))
    assert (decision.starts, decision.sizes, decision.kept) == ([], {"spot": 2}, ["s0"])


def test_a_pool_without_capacity_yields_and_says_why():
    jobs = [WaitingJob("a", BOTH, nodes=3), WaitingJob("b", BOTH, created=1)]
    decision = decide(jobs, [], budgets(trouble="AWS has none"))
    assert decision.sizes == {"backup": 3}
    assert "pool 'spot' cannot grow: AWS has none" in decision.reasons["b"]


def test_priority_beats_age():
    jobs = [WaitingJob("old", ("spot",)), WaitingJob("urgent", ("spot",), priority=1, created=9)]
    assert decide(jobs, [NodeSlots("s0", "spot", 4, 4)], budgets(1)).starts[0].job == "urgent"


def test_small_jobs_fill_the_slots_that_a_large_one_is_not_waiting_for():
    machines = [
        NodeSlots("s0", "spot", 4, 1),
        NodeSlots("s1", "spot", 4, 3),
        NodeSlots("s2", "spot", 4, 2),
    ]
    jobs = [
        WaitingJob("large", ("spot",), nodes=2),
        *(WaitingJob(n, ("spot",), slots=1, created=1) for n in "xy"),
    ]
    decision = decide(jobs, machines, budgets(3))
    assert decision.starts == [Placement("x", "spot", ("s0",))]
    assert "kept for job large" in decision.reasons["y"]


def test_only_a_node_that_is_idle_and_unwanted_leaves():
    machines = [
        NodeSlots(f"s{n}", "spot", 4, free, idle_for=99) for n, free in enumerate((4, 4, 3))
    ]
    decision = decide([WaitingJob("a", ("spot",))], machines, budgets(3))
    assert (decision.starts[0].nodes, decision.removals) == (("s0",), ["s1"])
    assert decide([], machines, budgets(3, min_nodes=3)).removals == []


def random_job(chance, name, pools, now):
    queue = chance.choice([("a", "b"), ("c",)])
    first = pools[chance.choice(queue)]
    nodes, slots = (
        chance.randint(1, first.max_nodes),
        chance.choice([None, chance.randint(1, first.slots)]),
    )
    fitting = tuple(
        p for p in queue if pools[p].max_nodes >= nodes and pools[p].slots >= (slots or 0)
    )
    return WaitingJob(name, fitting, nodes, slots, chance.randint(0, 1), now)


@pytest.mark.parametrize("batch", range(4))
def test_random_histories_run_each_job_once_within_budget_and_end_at_the_minimum(batch):
    for seed in range(batch * 500, (batch + 1) * 500):
        chance = random.Random(seed)
        pools = {name: Pool(chance.choice([1, 2, 8]), chance.randint(1, 4)) for name in "abc"}
        pools["c"].min_nodes = pools["c"].size = chance.randint(0, 1)
        world, submitted = Simulation(pools), 0
        for _ in range(15):
            for _ in range(chance.choice([0, 0, 1, 3])):
                submitted += 1
                world.submit(
                    random_job(chance, str(submitted), pools, world.now), chance.randint(1, 4)
                )
            if chance.random() < 0.1:
                pools[chance.choice("abc")].trouble = chance.choice([None, "no capacity"])
            if world.nodes and chance.random() < 0.1:
                world.lose(chance.choice(list(world.nodes)))
            world.step()
        for pool in pools.values():
            pool.trouble = None
        while world.waiting or world.running or any(p.size > p.min_nodes for p in pools.values()):
            world.step()
            assert world.now < 300, seed
        assert len(world.started) == submitted, seed


def test_an_endless_stream_of_small_jobs_does_not_starve_a_large_one():
    for seed in range(200):
        chance = random.Random(seed)
        world = Simulation({"a": Pool(slots=4, max_nodes=4)})
        for tick in range(20):
            if tick == 8:
                world.submit(
                    WaitingJob("large", ("a",), chance.randint(2, 4), created=world.now), 1
                )
            for small in range(2):
                world.submit(
                    WaitingJob(f"{tick}.{small}", ("a",), slots=1, created=world.now + 0.5),
                    chance.randint(1, 5),
                )
            world.step()
        # It waits for the longest small job, and then for nodes to boot.
        assert world.started["large"] <= 9 + 5 + 2, seed
