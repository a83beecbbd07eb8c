"""The two dynamic providers, which a `local` stack's state names by their modules."""

import pytest

from tests.rig.paths import ROOT
from tests.upgrade.released import ReleasedProject, destructive

pytestmark = pytest.mark.slow


def bring_up(project):
    project.configure("local", {"backend": "local", "pools": {"cpu": {"nodes": 2}}})
    project.up("local")
    assert project.processes()
    trace = project.take_trace()
    assert trace["program"] == trace["provider"] == {project.released}


def test_a_checkouts_stack_is_destroyed_with_no_up_first():
    # An `up` may write today's provider into the state, and so hide that the old name is gone.
    with ReleasedProject() as project:
        bring_up(project)
        project.upgrade()
        project.destroy("local")
        assert project.take_trace() == {"provider": {ROOT}}
        assert not project.processes()


def test_a_repository_made_by_init_is_destroyed_with_no_up_first():
    with ReleasedProject(checkout=False) as project:
        bring_up(project)
        project.upgrade()
        project.destroy("local")
        assert project.take_trace() == {"provider": {ROOT}}
        assert not project.processes()


def test_a_repository_made_by_init_keeps_its_nodes_and_runs_its_job():
    with ReleasedProject(checkout=False) as project:
        bring_up(project)
        servers = set(project.processes())
        project.upgrade()
        steps = project.steps_of_up("local")
        assert steps
        assert destructive(steps) == []
        assert servers <= set(project.processes())
        launched = project.muster("launch", "--stack", "local", check=True)
        assert launched.stdout.count("Hello from rank") == 4
        assert project.take_trace() == {"cli": {ROOT}, "program": {ROOT}, "provider": {ROOT}}
