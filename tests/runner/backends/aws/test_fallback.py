from hypothesis import given
from hypothesis import strategies as st

from infra.model.pinned import Choice
from runner.backends.aws.fallback import FallbackSearch


def at(zone, kind="big", market="on-demand"):
    return Choice(instance_type=kind, market=market, zone=zone)


def everywhere(zones, *kind):
    return [at(zone, *kind) for zone in zones]


def test_zones_come_before_types_and_a_quota_skips_the_type():
    search = FallbackSearch({"gpu": everywhere("abc") + everywhere("abc", "small")})
    search.refuse("gpu", at("a"))
    assert search.move({"gpu": at("a")}, {"gpu"}) == {"gpu": at("b")}
    search.refuse("gpu", at("b"), in_every_zone=True)
    assert search.move({"gpu": at("b")}, {"gpu"}) == {"gpu": at("a", "small")}


def test_the_head_follows_to_a_zone_that_suits_both():
    search = FallbackSearch({"gpu": everywhere("abc"), "head": everywhere("ac"), "web": [at(None)]})
    search.refuse("gpu", at("a"))
    current = {"gpu": at("a"), "head": at("a"), "web": at(None)}
    assert search.move(current, {"gpu"}) == {"gpu": at("c"), "head": at("c")}


def test_the_head_keeps_its_nodes_when_only_the_market_changes():
    search = FallbackSearch({"gpu": [at("a", market="spot"), at("a")], "head": everywhere("ab")})
    current = {"gpu": at("a", market="spot"), "head": at("a")}
    search.refuse("gpu", current["gpu"])
    assert search.move(current, {"gpu"}) == {"gpu": at("a")}


def test_pools_part_only_when_no_zone_suits_both():
    search = FallbackSearch({"gpu": everywhere("ab"), "head": everywhere("a")})
    search.refuse("gpu", at("a"))
    assert search.move({"gpu": at("a"), "head": at("a")}, {"gpu"}) == {"gpu": at("b")}


@given(st.dictionaries(st.sampled_from("xyz"), st.sets(st.sampled_from("abcd")), min_size=1))
def test_it_ends_and_finds_a_common_zone_whenever_there_is_one(has_room):
    search = FallbackSearch({pool: everywhere("abcd") for pool in has_room})
    current, tried = dict.fromkeys(has_room, at("a")), set()
    while short := {pool for pool in has_room if current[pool].zone not in has_room[pool]}:
        for pool in short:
            assert (pool, current[pool]) not in tried
            tried.add((pool, current[pool]))
            search.refuse(pool, current[pool])
        if (move := search.move(current, short)) is None:
            assert not all(has_room.values())
            return
        current |= move
    if set.intersection(*has_room.values()):
        assert len({choice.zone for choice in current.values()}) == 1
