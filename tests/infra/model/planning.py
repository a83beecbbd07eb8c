"""Facts for pure tests: moto's catalogue of instance types, in an invented account."""

from datetime import UTC, datetime

from moto.ec2.models.instance_types import INSTANCE_TYPES

from infra.model import images
from infra.model.config import StackConfig
from infra.model.facts import Facts, Live, LiveGroup, LiveNode, Prices
from infra.model.hardware import InstanceType
from infra.model.pinned import Image, Pinned
from infra.model.planner import make_plan
from infra.model.values import IMAGE_NAMES

NOW = datetime(2026, 3, 1, 12, tzinfo=UTC)
A, B, C = ZONES = ["us-west-2a", "us-west-2b", "us-west-2c"]
PRICES = {
    "t3.micro": 0.01,
    "m7i.large": 0.1,
    "c7g.large": 0.07,
    "g6.8xlarge": 2.0,
    "g5.8xlarge": 2.5,
    "p5.48xlarge": 55.0,
    "trn1.32xlarge": 21.5,
    "hpc6a.48xlarge": 2.9,
}


def published(release=1):
    sources = {images.source_of(n, a): a for n in IMAGE_NAMES for a in ("arm64", "x86_64")}
    return {
        source: Image(
            id=f"ami-{release:04}{index:04}",
            source=source,
            architecture=architecture,
            root_device="/dev/xvda" if "al2023" in source else "/dev/sda1",
            gb=75 if "deeplearning" in source else 8,
            user="ec2-user" if "al2023" in source else "ubuntu",
        )
        for index, (source, architecture) in enumerate(sources.items())
    }


def facts(**changes):
    usual = {
        "region": "us-west-2",
        "account": "123456789012",
        "now": NOW,
        "zones": ZONES,
        "types": {name: InstanceType.from_description(INSTANCE_TYPES[name]) for name in PRICES},
        "similar_types": list(PRICES),
        "offered": dict.fromkeys(PRICES, ZONES),
        "images": published(),
        "prices": Prices(on_demand=PRICES, spot={"g6.8xlarge": {A: 0.8, B: 0.9}}),
        "caller": "203.0.113.7/32",
    }
    return Facts(**usual | changes)


def config(pool=None, **keys):
    """A stack like `dev`, with `pool` laid over its one pool."""
    pools = {"gpu": {"instance_type": "g6.8xlarge", "nodes": 2} | (pool or {})}
    return StackConfig.parse({"ttl": "8h", "pools": pools} | keys, "test")


def plan(pool=None, known=None, overrides=None, **keys):
    return make_plan(config(pool, **keys), facts(**known or {}), "muster", "dev", "abc", overrides)


def applied(made, size=None):
    """What the next run finds once `made` is up, with its pools scaled to `size` since."""
    groups, nodes = {}, []
    for name, pool in made.pools.items():
        count = pool.nodes if size is None else size
        for group in pool.groups:
            desired = count if group.market == pool.choice.market else 0
            groups[group.name] = LiveGroup(desired=desired, applied_nodes=str(pool.nodes))
        nodes += [LiveNode(pool=name, **pool.choice.model_dump())] * count
    pools = {name: pool.pinned for name, pool in made.pools.items()}
    return {
        "pinned": Pinned(stack=made.pinned, pools=pools, deadline=made.deadline),
        "live": Live(groups=groups, nodes=nodes, has_vpc=True, has_address=True),
    }
