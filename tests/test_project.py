"""The project as a whole: which way imports go, and that the manual keeps step with the code."""

import ast
import re

import pytest

from infra.model.job import JobSettings
from runner.cli.job_options import job_options
from runner.cli.main import muster
from runner.node.task import Cause
from tests.rig.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EDGES = ("asyncssh", "boto3", "botocore", "pulumi", "pulumi_aws")


def imports_in(place):
    path = ROOT / place
    for file in [path] if path.is_file() else path.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module


@pytest.mark.parametrize(
    ("place", "forbidden"),
    [
        ("infra", ("runner",)),
        ("infra/model", (*EDGES, "infra.aws", "infra.local")),
        ("runner", ("pulumi", "pulumi_aws", "tests")),
        ("runner/launchers", (*EDGES, "runner.remote", "runner.jobs")),
        ("runner/queue/decision.py", (*EDGES, "runner.remote", "runner.cluster")),
    ],
)
def test_imports_go_one_way(place, forbidden):
    found = list(imports_in(place))
    assert found
    assert [
        name for name in found if f"{name}.".startswith(tuple(f"{f}." for f in forbidden))
    ] == []


def test_every_job_key_has_a_flag_and_every_key_and_cause_is_in_the_manual():
    flags = {option.name for option in job_options(lambda: None).__click_params__}
    manual = (ROOT / "docs" / "jobs.md").read_text()
    assert set(JobSettings.model_fields) <= flags
    names = [*JobSettings.model_fields, *(set(Cause.__args__) - {"cancelled"})]
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_every_command_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    public = [name for name, command in muster.commands.items() if not command.hidden]
    assert [name for name in public if not re.search(rf"(`|runner |muster ){name}\b", manual)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.slow
def test_the_librarys_example_runs(project):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "library.md").read_text(), re.S)[1]
    project.configure("local")
    project.up("local")
    printed = project.run("python", "-c", example, cwd=project.root / "examples", check=True).stdout
    assert "succeeded. ['0', '1', '2', '3']" in printed
