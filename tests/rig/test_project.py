import pytest

from tests.rig import Project, processes, wait_for


def test_closing_a_project_ends_its_daemons_and_no_others():
    daemon = ("sh", "-c", "sleep 600 >/dev/null 2>&1 &")
    with Project() as other:
        other.run(*daemon)
        with Project() as project:
            project.run(*daemon)
            (ours,) = wait_for(project.processes)
        assert not processes.is_alive(ours.pid)
        assert len(other.processes()) == 1


def test_the_callers_credentials_do_not_reach_a_project(monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "production")
    monkeypatch.setenv("PULUMI_ACCESS_TOKEN", "production")
    with Project() as project:
        shown = project.run("env", env={"MUSTER_HOME": None}).stdout
    assert "production" not in shown
    assert "MUSTER_HOME" not in shown


def test_a_failed_command_shows_its_output():
    with Project() as project, pytest.raises(AssertionError, match=r"exited 3\n42"):
        project.run("sh", "-c", "echo $((6 * 7)); exit 3", check=True)
