import copy

import pytest
from moto.ec2.models.instance_types import INSTANCE_TYPES

from infra.model.hardware import InstanceType, efa_count, interfaces


def machine(name):
    return InstanceType.from_description(INSTANCE_TYPES[name])


def layout(described):
    return [(each.card, each.device, each.type) for each in interfaces(described, efa=True)]


def test_every_type_gets_all_of_its_efas_within_ec2s_rules():
    for name, info in INSTANCE_TYPES.items():
        network, found = info["NetworkInfo"], interfaces(machine(name), efa=True)
        cards = {card["NetworkCardIndex"]: card for card in network["NetworkCards"]}
        assert efa_count(found) == network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 0), name
        assert (found[0].card, found[0].device) == (0, 0), name
        assert [each for each in found if each.type != "efa-only"] == [found[0]], name
        assert len({each.card for each in found}) == len(found), name
        for each in found:
            assert each.device < cards[each.card]["MaximumNetworkInterfaces"], name
            assert each.type in cards[each.card].get("InterfaceTypes", [each.type]), name
        assert [each.type for each in interfaces(machine(name), efa=False)] == ["interface"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("t3.micro", [(0, 0, "interface")]),
        ("g6.8xlarge", [(0, 0, "efa")]),
        ("i7ie.48xlarge", [(0, 0, "efa")]),
        ("hpc6id.32xlarge", [(0, 0, "efa"), (1, 0, "efa-only")]),
        ("p5.48xlarge", [(0, 0, "efa"), *((card, 1, "efa-only") for card in range(1, 32))]),
        ("p6-b300.48xlarge", [(0, 0, "interface"), *((c, 1, "efa-only") for c in range(1, 17))]),
    ],
)
def test_known_layouts_with_and_without_interface_types(name, expected):
    older = copy.deepcopy(INSTANCE_TYPES[name])
    for card in older["NetworkInfo"]["NetworkCards"]:
        card.pop("InterfaceTypes", None)
    assert layout(machine(name)) == layout(InstanceType.from_description(older)) == expected


def test_gb200_uses_the_cards_that_aws_names():
    described = machine("p6-b300.48xlarge").model_copy(update={"name": "p6e-gb200.36xlarge"})
    assert [card for card, _, _ in layout(described)] == [0, 1, 5, 9, 13]


@pytest.mark.parametrize(
    ("name", "kind", "count"),
    [
        ("p5.48xlarge", "nvidia", 8),
        ("g6f.large", "nvidia", 1),
        ("trn1.32xlarge", "neuron", 32),
        ("trn2.48xlarge", "neuron", 64),
        ("trn3.48xlarge", "neuron", 64),
        ("m7i.large", None, 0),
    ],
)
def test_accelerators(name, kind, count):
    assert (machine(name).accelerator, machine(name).accelerators) == (kind, count)
