"""The project as a whole: which way imports go, and that flags keep step with job keys."""

import ast

import pytest

from infra.model.job import JobSettings
from runner.cli.job_options import job_options
from tests.rig.paths import ROOT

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
        ("runner/queue/scheduler.py", (*EDGES, "runner.remote", "runner.cluster")),
    ],
)
def test_imports_go_one_way(place, forbidden):
    found = list(imports_in(place))
    assert found
    assert [
        name for name in found if f"{name}.".startswith(tuple(f"{f}." for f in forbidden))
    ] == []


def test_every_job_key_has_a_flag():
    flags = {option.name for option in job_options(lambda: None).__click_params__}
    assert set(JobSettings.model_fields) <= flags
