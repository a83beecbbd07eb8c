import pytest
import yaml

from infra.bootstrap import mark
from infra.model.errors import BadInput
from runner.branches.stacks import secrets_settings
from runner.branches.templates import Recipe, derive
from runner.project.scaffold import init
from runner.pulumi_cli.operations import StackState
from runner.pulumi_cli.project import PulumiProject

VPC = "vpc-0123456789abcdef0"
POOLS = {"muster:pools": {"cpu": {"instanceType": "c7i.large"}}}


@pytest.fixture
def template(tmp_path):
    def write(**keys):
        (init(tmp_path).root / "Pulumi.dev.yaml").write_text(
            yaml.safe_dump({"config": POOLS | keys})
        )
        return PulumiProject(tmp_path)

    return write


def state_of(branch=None):
    resources = [{"type": "aws:ec2/vpc:Vpc", "id": VPC}]
    if branch:
        outputs = {"mark": mark.Mark(branch, 1000, 600).text}
        resources.append({"type": mark.RESOURCE_TYPE, "outputs": outputs})
    return StackState({"resources": resources})


@pytest.mark.parametrize(
    ("keys", "given", "hours"),
    [({}, None, 4), ({"muster:ttl": "8h"}, None, 8), ({"muster:ttl": "8h"}, "1h", 1)],
)
def test_a_branch_stack_always_has_a_ttl(template, keys, given, hours):
    derived = derive(template(**keys), Recipe("dev", branch="a", ttl=given), None)
    assert derived.config.ttl == mark.in_config(derived.values).ttl == hours * 3600


def test_a_named_copy_is_no_branch_stack_even_of_one(template):
    project = template(**{mark.CONFIG_KEY: mark.Mark("a", 0, 600).text, "aws:region": "eu-west-1"})
    derived = derive(project, Recipe("dev", "copy"), None)
    assert (mark.in_config(derived.values), derived.config.ttl) == (None, None)
    assert derived.values["aws:region"] == "eu-west-1"


def test_a_later_run_does_not_restart_the_clock(template):
    derived = derive(template(), Recipe("dev", branch="a"), state_of("a"))
    assert mark.in_config(derived.values).created == 1000


def test_a_shared_network_takes_the_place_of_a_new_one(template):
    project = template(**{"muster:network": {"cidr": "10.1.0.0/16"}})
    network = derive(project, Recipe("dev", branch="a", network=VPC), None).config.network
    assert (network.vpc_id, network.cidr) == (VPC, None)


@pytest.mark.parametrize(
    ("recipe", "state", "said"),
    [
        (Recipe("dve", "copy"), None, "Did you mean 'dev'"),
        (Recipe("dev"), None, "needs one name"),
        (Recipe("dev", "copy", "a"), None, "needs one name"),
        (Recipe("dev", "../copy/x/y"), None, "not a valid name"),
        (Recipe("dev", "dev"), None, "its own template"),
        (Recipe("dev", "local"), None, "a config of its own"),
        (Recipe("dev", "copy"), state_of("a"), "belongs to branch 'a'"),
        (Recipe("dev", branch="a"), state_of(), "did not make it"),
        (Recipe("dev", branch="a", ttl="0"), None, "too short"),
        (Recipe("dev", branch="a", network="default"), None, "vpc_id"),
    ],
)
def test_refusals(template, recipe, state, said):
    with pytest.raises(BadInput, match=said):
        derive(template(), recipe, state)


def test_a_stacks_key_is_recovered_from_its_state():
    cloud = {"type": "cloud", "state": {"url": "awskms://k", "encryptedkey": "e"}}
    wanted = {"secretsprovider": "awskms://k", "encryptedkey": "e"}
    assert secrets_settings({"secrets_providers": cloud}) == wanted
    assert secrets_settings({}) == {}
