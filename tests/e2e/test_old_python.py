"""A node whose Python is too old for Muster has its version named."""

import ast
import sys

import pytest

from runner.node.paths import CODE
from tests import rig
from tests.rig.paths import NODE_PATH

STAND_IN = f"""\
#!{sys.executable} -IS
import sys
sys.version_info = (3, 8, 10, "final", 0)
start = sys.argv.index("-c")
code, sys.argv = sys.argv[start + 1], ["-c", *sys.argv[start + 2 :]]
exec(code)
"""


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    (folder / "python3").write_text(STAND_IN)
    (folder / "python3").chmod(0o755)
    with rig.LoopbackHosts(1, env={"PATH": f"{folder}:{NODE_PATH}"}) as made:
        yield made


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [["doctor"], ["launch", "--", "true"], ["put", "job.yaml", "here"], ["spec", "--probe"]],
)
def test_the_version_is_named(project, hosts, words):
    result = project.runner(words[0], *hosts.args, *words[1:])
    assert result.returncode != 0
    said = " ".join((result.stdout + result.stderr).split())
    assert "Python 3.8.10" in said
    assert "3.9 or later" in said


@pytest.mark.parametrize("name", ["bootstrap.py", "torchrun.py"])
def test_what_an_old_python_may_run_has_only_old_syntax(name):
    tree = ast.parse((CODE / "bin" / name).read_text(), feature_version=(3, 6))
    imported = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert "__future__" not in imported  # 3.6 has no `annotations` there
