"""Keys, causes, variables and messages in the manual are those in the code.

tests/infra/model/test_config.py does the same for the keys of stacks and pools.
"""

import ast
import re
from functools import cache

import pytest
import yaml

from infra.model.config import from_pulumi
from infra.model.job import Container, Git, JobSettings, LauncherName
from runner import Job, ResourceSpec
from runner.domain.outcome import Failure, Verdict
from runner.jobs.verdict import may_restart
from runner.node.protocol import Cause
from tests.docs import manual
from tests.rig.paths import ROOT

JOBS = manual.text_of("jobs.md")


def sources(*suffixes):
    files = (path for name in ("infra", "muster", "runner") for path in (ROOT / name).rglob("*"))
    return [path.read_text() for path in files if path.suffix in suffixes]


def first_column(rows):
    return {name for row in rows for name in manual.spans(row[0])}


def test_job_keys():
    rows = manual.rows(JOBS, "Key")
    assert first_column(rows) == JobSettings.model_fields.keys()
    meanings = {key: set(manual.spans(meaning)) for key, _, meaning in rows}
    assert Git.model_fields.keys() <= meanings["`git`"]
    assert Container.model_fields.keys() <= meanings["`container`"]


def test_the_defaults_of_job_keys():
    stated = {key.strip("`"): text.strip("`") for key, text, _ in manual.rows(JOBS, "Key")}
    plain = [key for key, value in Job() if isinstance(value, str | int | float)]
    assert plain
    assert dict(Job(**{key: stated[key] for key in plain})) == dict(Job())


def test_launchers():
    assert first_column(manual.rows(JOBS, "Launcher")) == set(LauncherName.__args__)


def test_causes_and_which_are_restarted():
    stated = {
        cause: restarted == "yes"
        for causes, _, restarted in manual.rows(JOBS, "Cause")
        for cause in manual.spans(causes)
    }
    assert stated == {
        cause: may_restart(Verdict(failure=Failure(node="", cause=cause)), attempts=1, restarts=1)
        for cause in {*Cause.__args__, "never_started"} - {"cancelled"}
    }


def test_variables():
    def variables(texts):
        return {name for text in texts for name in re.findall(r"\bMUSTER_[A-Z_]+", text)}

    stated = variables(page.read_text() for page in manual.PAGES)
    assert stated == variables(sources(".py", ".sh", ".tmpl"))


@pytest.mark.parametrize("block", [b for b in manual.BLOCKS if b.language == "yaml"], ids=str)
def test_a_yaml_example_is_valid(block, tmp_path):
    document, path = yaml.safe_load(block.text), tmp_path / "example.yaml"
    path.write_text(block.text)
    if "run" in document:
        assert Job.from_file(path).run
    elif "nodes" in document:
        assert len(ResourceSpec(path).nodes) == len(document["nodes"])
    else:
        config = document.get("config", document)
        assert [key for key in config if not key.startswith(("muster:", "aws:"))] == []
        assert from_pulumi(config, [], str(block)).pools


@cache
def messages():
    """Every string in the product but its docstrings, with `…` for what is filled in."""
    found = []
    for source in sources(".py"):
        nodes = list(ast.walk(ast.parse(source)))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                parts = (p.value if isinstance(p, ast.Constant) else "…" for p in node.values)
                found.append("".join(parts))
            elif isinstance(node, ast.Constant) and node not in docstrings:
                found.append(re.sub(r"\{\w+\}", "…", str(node.value)))
    return re.sub("…+", "…", "\n".join(found))


@pytest.mark.slow
def test_troubleshooting_quotes_the_products_messages():
    quoted = first_column(manual.rows(manual.text_of("troubleshooting.md"), "Message"))
    assert sorted(fragment for fragment in quoted if fragment not in messages()) == []
