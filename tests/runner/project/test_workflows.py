import shutil
import subprocess

import pytest
import yaml

from runner.project.scaffold import INSTALL_SCRIPT, WORKFLOWS, init, workflows
from tests.rig.paths import ROOT, caller_path


def load(name):
    return yaml.safe_load((ROOT / ".github" / "workflows" / name).read_text())


def test_this_repository_uses_the_workflows_that_init_writes():
    for path, text in workflows(ROOT, ROOT).items():
        assert path.read_text() == text, f"{path} differs from runner/project/templates."


@pytest.mark.slow
def test_actionlint_and_shellcheck_pass(tmp_path):
    actionlint = shutil.which("actionlint", path=caller_path())
    assert actionlint, "Run scripts/setup-programs.sh --tests."
    init(tmp_path, github=True, requirement="muster @ git+https://example.invalid/muster.git")
    files = [*tmp_path.glob(".github/workflows/*"), *ROOT.glob(".github/workflows/*")]
    scripts = [tmp_path / INSTALL_SCRIPT, ROOT / INSTALL_SCRIPT]
    for argv in ([actionlint, *files], ["shellcheck", *scripts]):
        done = subprocess.run(argv, capture_output=True, text=True, env={"PATH": caller_path()})
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", WORKFLOWS)
def test_no_expression_reaches_a_shell_and_no_key_is_stored(name):
    workflow = load(name)
    steps = [step for job in workflow["jobs"].values() for step in job["steps"]]
    assert [step for step in steps if "${{" in step.get("run", "")] == []
    assert "secrets." not in str(workflow)
    assert "pull_request_target" not in str(workflow)
    assert workflow["permissions"] == {"contents": "read"}


def test_only_the_repositorys_own_pull_requests_reach_aws_and_one_run_at_a_time():
    jobs = load("muster.yml")["jobs"]
    assert "permissions" not in jobs["local"]
    assert jobs["local"]["steps"] == jobs["aws"]["steps"]
    for job in (jobs["aws"], jobs["close"]):
        terms = job["if"].split(" && ")
        assert "github.event.pull_request.head.repo.full_name == github.repository" in terms
        assert job["concurrency"] == {
            "group": "muster-${{ github.head_ref }}",
            "cancel-in-progress": False,
        }
