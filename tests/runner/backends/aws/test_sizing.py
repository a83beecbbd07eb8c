from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.backends.aws import sizing
from runner.backends.aws.sizing import ScalingGroup


def group(name, desired, members, minimum=0):
    return ScalingGroup(name, desired, minimum, tuple(f"{name}-{n}" for n in range(members)))


def applied(groups, sizes):
    return [replace(each, desired=sizes.get(each.name, each.desired)) for each in groups]


counts = st.integers(0, 6)
pools = st.tuples(counts, counts, counts, counts).map(
    lambda n: [group("spot", n[0] + n[1], n[0]), group("on-demand", n[2] + n[3], n[2])]
)


def test_growth_goes_to_spot_until_spot_refuses():
    pool = [group("spot", 1, 1), group("on-demand", 1, 1)]
    assert sizing.raised(pool, 5, set()) == {"spot": 4}
    pool[0] = group("spot", 4, 2)
    assert sizing.raised(pool, 5, {"spot"}) == {"spot": 2, "on-demand": 3}


def test_the_last_group_goes_on_asking():
    assert sizing.raised([group("only", 4, 1)], 4, {"only"}) == {}


@given(pools, counts, st.sets(st.sampled_from(["spot", "on-demand"])))
def test_raising_drops_no_member_and_a_second_caller_adds_nothing(pool, size, refused):
    size = max(size, sizing.total(pool))
    after = applied(pool, sizing.raised(pool, size, refused))
    assert sizing.total(after) == size
    assert all(each.desired >= len(each.members) for each in after)
    assert sizing.raised(after, size, refused) == {}


@given(pools, counts)
def test_trimming_drops_only_what_was_not_granted(pool, size):
    after = applied(pool, sizing.trimmed(pool, size))
    members = sum(len(each.members) for each in pool)
    assert sizing.total(after) == max(members, min(size, sizing.total(pool)))
    assert all(each.desired >= len(each.members) for each in after)


def test_trimming_keeps_the_minimum():
    assert sizing.trimmed([group("only", 4, 0, minimum=2)], 0) == {"only": 2}


@pytest.mark.parametrize(
    ("reason", "quota"),
    [
        ("We currently do not have sufficient p5.48xlarge capacity in the zone", False),
        ("Could not launch Spot Instances. UnfulfillableCapacity - Unable to fulfill", False),
        ("Insufficient capacity. Launching EC2 instance failed.", False),
        ("There is no Spot capacity available that matches your request.", False),
        ("Your Spot request price of 0.1 is lower than the minimum", False),
        ("You have requested more vCPU capacity than your current vCPU limit of 0", True),
        ("Max spot instance count exceeded", True),
    ],
)
def test_a_shortage_is_believed_at_once(reason, quota):
    assert sizing.is_refused([reason])
    assert sizing.is_quota(reason) == quota


def test_another_failure_may_pass():
    reason = "Value (muster-x-node) for parameter iamInstanceProfile.name is invalid."
    assert not sizing.is_refused([reason] * 2)
    assert sizing.is_refused([reason] * 3)
