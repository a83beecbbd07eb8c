import pytest
from hypothesis import given
from hypothesis import strategies as st

from infra.model.errors import BadInput
from runner.branches.names import is_branch_stack_name, stack_name
from runner.pulumi_cli.project import check_name


def test_the_rule_never_changes():
    assert stack_name("feat/a") == "br-feat-a-d54ad782bf588d2f"


def test_branches_that_look_alike_get_names_that_differ_in_more_than_case():
    branches = [
        "feat/a",
        "feat-a",
        "Feat/A",
        "caf\u00e9",
        "cafe\u0301",
        "cafe",
        "模型",
        "模",
        "\udcff",
    ]
    branches += ["x" * 300, "x" * 299 + "y", stack_name("feat/a")]
    assert len({stack_name(branch).lower() for branch in branches}) == len(branches)


@given(st.text(min_size=1, max_size=400))
def test_every_name_is_valid(branch):
    name = stack_name(branch)
    assert check_name(name) == name.lower()
    assert is_branch_stack_name(name)


def test_an_empty_branch_is_refused():
    with pytest.raises(BadInput, match="empty"):
        stack_name("")
