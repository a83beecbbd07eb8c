import shlex

import pytest
import yaml

from infra.model.errors import BadInput
from runner import Job
from runner.project.scaffold import init, requirement_of
from runner.pulumi_cli.config import StackSettings


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("folder", "name"), [("My Model", "My-Model"), ("模型", "cluster"), ("1", "1")]
)
def test_what_it_writes_is_valid(tmp_path, folder, name):
    root = init(tmp_path / folder).root
    assert yaml.safe_load((root / "Pulumi.yaml").read_text())["name"] == name
    assert StackSettings.of_file(root / "Pulumi.dev.yaml").config.ttl
    assert StackSettings.of_file(root / "Pulumi.local.yaml").config.backend == "local"
    assert Job.from_file(root / "job.yaml").run


def test_it_overwrites_nothing_and_a_second_run_adds_only_what_is_missing(tmp_path):
    (tmp_path / "job.yaml").write_text("mine")
    (tmp_path / "Pulumi.dev.yaml").symlink_to("nowhere")
    assert {path.name for path in init(tmp_path).kept} == {"job.yaml", "Pulumi.dev.yaml"}
    assert (tmp_path / "job.yaml").read_text() == "mine"
    assert not (tmp_path / "nowhere").exists()
    before = contents(tmp_path)
    assert init(tmp_path).written == []
    added = init(tmp_path, github=True, requirement="x").written
    assert {path.relative_to(tmp_path).parts[0] for path in added} == {
        ".github",
        "muster-bootstrap",
    }
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize(
    ("existing", "options", "said"),
    [
        ({"Pulumi.yaml": "name: theirs"}, {}, "another Pulumi project"),
        ({"muster-stack": "a file"}, {}, "Cannot create"),
        ({".github": "a file"}, {"github": True, "requirement": "x"}, "Cannot create"),
        ({}, {"name": "a b"}, "not a valid name"),
        ({}, {"requirement": "x"}, "--github"),
    ],
)
def test_a_refusal_leaves_the_folder_as_it_was(tmp_path, existing, options, said):
    for name, text in existing.items():
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    with pytest.raises(BadInput, match=said):
        init(tmp_path, **options)
    assert contents(tmp_path) == before


def test_a_project_in_a_subfolder_has_its_workflows_at_the_top(tmp_path):
    (tmp_path / ".git").mkdir()
    requirement = "muster @ git+https://example.invalid/it's.git@main"
    init(tmp_path / "ml" / "cluster", github=True, requirement=requirement)
    workflow = yaml.safe_load((tmp_path / ".github/workflows/muster.yml").read_text())
    assert workflow["defaults"]["run"]["working-directory"] == "ml/cluster"
    last = (tmp_path / ".github/muster-install.sh").read_text().splitlines()[-1]
    assert shlex.split(last)[-1] == requirement


@pytest.mark.parametrize(
    ("url", "wanted"),
    [
        ("https://me:token@example.invalid/m.git", "git+https://example.invalid/m.git@abc"),
        ("ssh://git@example.invalid/m.git", "git+ssh://git@example.invalid/m.git@abc"),
    ],
)
def test_ci_installs_the_same_commit_and_gets_no_token(url, wanted):
    record = {"url": url, "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    assert requirement_of(record) == f"muster @ {wanted}"
    assert requirement_of({}) is None
