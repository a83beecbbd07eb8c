import ast

import pytest

from infra.model.files import read_yaml
from infra.model.job import JobSettings
from tests.rig.paths import ROOT


@pytest.mark.parametrize("name", ["job.yaml", "examples/allreduce.yaml"])
def test_a_job_file_runs_a_script_that_imports_nothing_of_ours(name):
    file = ROOT / name
    job = JobSettings.parse(read_yaml(file), name)
    script = file.parent / (job.workdir or ".") / job.run[0]
    imported = set()
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module)
    assert "torch" in imported
    assert not {module.split(".")[0] for module in imported} & {"infra", "runner"}
