import json

import pytest
import yaml

from infra.model.errors import BadInput
from runner.pulumi_cli import config
from runner.pulumi_cli.config import StackSettings
from runner.pulumi_cli.project import PulumiProject, check_name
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
    file.write_text("encryptionsalt: salt\nconfig: {aws:profile: lab, muster:ttl: 8h, head: x}")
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


@pytest.mark.parametrize("name", ["", "a b", "é", "a" * 101, "a/b/c/d", "dev\n"])
def test_a_bad_stack_name_is_refused(name):
    with pytest.raises(BadInput, match="not a valid name"):
        check_name(name)


@pytest.mark.parametrize("span", ["8", "soon", -5, float("nan"), "30s"])
def test_a_bad_duration_is_refused(span):
    with pytest.raises(BadInput):
        seconds_in(span, least=60)
