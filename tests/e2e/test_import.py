import json
import sys

import pytest

from tests.rig.isolated.hosts import unavailable
from tests.rig.paths import ROOT
from tests.runner.formats.files import OWN

pytestmark = pytest.mark.slow


def test_json_writes_nothing(project):
    before = sorted(project.root.iterdir())
    result = project.runner("import", OWN / "clearml.yaml", "--json", check=True)
    report = json.loads(result.stdout)
    assert (report["region"], list(report["config"]["queues"])) == ("us-west-2", ["train"])
    assert any("spare" in note for note in report["notes"])
    assert sorted(project.root.iterdir()) == before


def test_a_stack_is_replaced_only_by_force_and_pulumi_reads_what_was_written(project):
    path = project.configure("dev")
    project.pulumi("config", "set", "--secret", "other:word", "open", "--stack", "dev")
    before = path.read_text()
    arguments = ("import", OWN / "ray-old.yaml", "--stack", "dev")
    refused = project.runner(*arguments)
    assert (refused.returncode, path.read_text()) == (2, before)
    assert "--force" in refused.stderr

    written = project.runner(*arguments, "--force", cwd=project.root / "examples", check=True)
    assert written.stdout.strip() == str(path)
    assert "note: " in written.stderr
    [salt] = [line for line in before.splitlines() if line.startswith("encryptionsalt")]
    assert salt in path.read_text()
    seen = json.loads(project.pulumi("config", "--json", "--stack", "dev").stdout)
    wanted = json.loads(project.runner(*arguments, "--json").stdout)["config"]
    assert {key: seen[f"muster:{key}"]["objectValue"] for key in ("pools", "job_defaults")} == {
        key: wanted[key] for key in ("pools", "job_defaults")
    }


def test_a_refusal_is_one_message_and_writes_nothing(project):
    (project.root / "other.yaml").write_text("cluster_name: other\nprovider:\n  type: gcp\n")
    result = project.runner("import", "other.yaml")
    assert result.returncode == 2
    assert result.stderr.startswith("error: other.yaml, line 3: provider.type is 'gcp'")
    assert not (project.root / "Pulumi.other.yaml").exists()


def test_a_ray_file_of_three_machines_comes_up_as_three(project):
    if reason := unavailable():
        pytest.skip(reason)
    with_only_loopback = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    tests = ["-m", "pytest", "-p", "no:cacheprovider", "tests/runner/formats/three_machines.py"]
    # Ray's sockets have to fit a short path, so the temporary folder is the usual one.
    result = project.run(
        *with_only_loopback, sys.executable, *tests, cwd=ROOT, env={"TMPDIR": None}, timeout=550
    )
    assert "2 passed" in result.stdout, result.stdout + result.stderr
