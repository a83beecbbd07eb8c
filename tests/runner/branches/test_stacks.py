import json
from unittest import mock

import pytest
from click.testing import CliRunner

from infra.model.errors import ClusterError
from runner.branches import stacks
from runner.branches.templates import Recipe
from runner.cli.stack import down as command
from runner.domain.results import Teardown
from runner.stack.down import LeftBehind


def down(*words, **outcome):
    with mock.patch.object(stacks, "down", **outcome):
        return CliRunner().invoke(command, ["--branch", "a", *words]).stdout


def test_down_of_a_branch_reports_as_any_other_does():
    done = Teardown("br-a", stopped_jobs=["job-1"])
    assert down(return_value=done) == "Stopped job-1.\nNothing is left of stack 'br-a'.\n"
    assert json.loads(down("--json", side_effect=LeftBehind(done, [])))["stack"] == "br-a"
    assert down(return_value=None) == "Branch 'a' has no stack.\n"


@pytest.mark.slow
def test_a_failed_up_leaves_the_selected_stack_selected(project, monkeypatch):
    project.configure("local")
    project.pulumi("stack", "select", "local")
    project.activate(monkeypatch)
    monkeypatch.setattr(stacks.Cluster, "up", mock.Mock(side_effect=ClusterError("No.")))
    with pytest.raises(ClusterError, match="No"):
        stacks.up(Recipe("local", branch="a"))
    listed = json.loads(project.pulumi("stack", "ls", "--json").stdout)
    assert [(each["name"], each["current"]) for each in listed] == [("local", True)]
