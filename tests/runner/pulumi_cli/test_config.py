import json
from unittest import mock

import pytest
import yaml

from infra.model.errors import BadInput
from runner.pulumi_cli import config
from runner.pulumi_cli.config import StackSettings
from runner.pulumi_cli.project import PulumiProject, StackIsNotUp, check_name
from runner.stack.access import seconds_in

POOLS = {"gpu": {"instanceType": "g6.8xlarge", "nodes": 2}}


@pytest.mark.parametrize(
    "document",
    [
        {"encryptionsalt": "v1:x", "config": {"aws:region": "eu-west-1", "muster:pools": POOLS}},
        {"region": "eu-west-1", "config": {"pools": POOLS}, "notes": ["from a file"]},
        {"region": "eu-west-1", "pools": POOLS},
    ],
)
def test_a_config_file_may_have_any_of_three_shapes(tmp_path, document):
    (tmp_path / "file").write_text(json.dumps(document))
    read = StackSettings.of_file(tmp_path / "file")
    assert (read.values["aws:region"], read.config.pools["gpu"].nodes) == ("eu-west-1", 2)


@pytest.mark.parametrize("text", ["- a", "config: 3", "", "pols: {}"])
def test_a_file_that_is_no_config_is_named(tmp_path, text):
    (tmp_path / "file").write_text(text)
    with pytest.raises(BadInput, match=str(tmp_path / "file")):
        StackSettings.of_file(tmp_path / "file")


def test_writing_replaces_our_keys_alone_and_reads_back_the_same(tmp_path):
    (tmp_path / "Pulumi.yaml").write_text("name: muster")
    file = tmp_path / "Pulumi.dev.yaml"
    file.write_text(
        "encryptionsalt: salt\nconfig: {aws:profile: lab, muster:access: public, head: x}"
    )
    given = {
        "region": "eu-west-1",
        "pools": {"gpu": POOLS["gpu"] | {"efa": False, "disk": 500, "idle_timeout": "5m"}},
        "job_defaults": {"env": {"PYTHON": "3.10"}},
    }
    checked = StackSettings.parse(config.namespaced(given), "here").config
    config.write_config(PulumiProject(tmp_path), "dev", given, checked)
    read = StackSettings.of_file(file)
    assert read.config == checked
    assert (read.values["aws:profile"], read.values["aws:region"]) == ("lab", "eu-west-1")
    assert yaml.safe_load(file.read_text())["encryptionsalt"] == "salt"


COMMENTED = """\
# Ask Kim before raising anything.
config:
  muster:ttl: 8h  # a working day
  muster:maxHourlyUsd: 20
  muster:pools:
    # For training.
    gpu:
      instance_type: g6.8xlarge
      nodes: 2  # one is a spare
"""


def rewritten(folder, text, given):
    """The stack's file after `up` was given a config, and the config that was checked."""
    (folder / "Pulumi.yaml").write_text("name: muster")
    (file := folder / "Pulumi.dev.yaml").write_text(text)
    project = PulumiProject(folder)
    with mock.patch.object(PulumiProject, "run", side_effect=StackIsNotUp("none")):
        checked = StackSettings.of_stack(project, "dev", given).config
    config.write_config(project, "dev", given, checked)
    assert StackSettings.of_file(file).config == checked
    return file.read_text(), checked


def test_comments_and_limits_that_are_not_named_stay(tmp_path):
    given = {"pools": {"gpu": {"instance_type": "g6.8xlarge", "nodes": 3}}}
    text, checked = rewritten(tmp_path, COMMENTED, given)
    assert (checked.ttl, checked.max_hourly_usd) == (8 * 3600, 20)
    assert text.splitlines()[:7] == COMMENTED.splitlines()[:7]
    assert "nodes: 3  # one is a spare" in text


def test_a_limit_that_is_named_changes_or_goes(tmp_path):
    _, checked = rewritten(tmp_path, COMMENTED, {"pools": POOLS, "ttl": None, "max_hourly_usd": 9})
    assert (checked.ttl, checked.max_hourly_usd) == (None, 9)


@pytest.mark.parametrize("second", ["*same", "{<<: *same, nodes: 2}"])
def test_pools_that_shared_an_anchor_are_changed_apart(tmp_path, second):
    text = f"config:\n  muster:pools:\n    a: &same {{instance_type: t3.small}}\n    b: {second}\n"
    pools = {name: {"instance_type": "t3.small", "nodes": n} for n, name in enumerate("ab", 1)}
    rewritten(tmp_path, text, {"pools": pools, "tags": {"paid": "yes"}})


@pytest.mark.parametrize("name", ["", "a b", "é", "a" * 101, "a/b/c/d", "dev\n"])
def test_a_bad_stack_name_is_refused(name):
    with pytest.raises(BadInput, match="not a valid name"):
        check_name(name)


@pytest.mark.parametrize("span", ["8", "soon", -5, float("nan"), "30s"])
def test_a_bad_duration_is_refused(span):
    with pytest.raises(BadInput):
        seconds_in(span, least=60)
