import os
import subprocess

import pytest

from runner.node import inotify
from runner.node.workspace.reads import ReadObserver
from runner.node.workspace.setup_inputs import Code, combined

FILES = ["./train.py", "./sub/requirements.txt", "./sub/other", "./src/a.py"]


@pytest.mark.parametrize("has_inotify", [True, False])
def test_what_is_read_and_listed_is_observed(tmp_path, monkeypatch, has_inotify):
    for name in FILES:
        (tmp_path / "work" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "work" / name).write_text("text")
    if not has_inotify:
        monkeypatch.setattr(inotify.Inotify, "watch", lambda *_: False)
    observer = ReadObserver(tmp_path / "work", FILES, [".", "./sub", "./src"])
    script = "test -f train.py; ls src; cd sub && cat requirements.txt >made"
    subprocess.run(["sh", "-c", script], cwd=tmp_path / "work", check=True, capture_output=True)
    records_times = has_inotify or not os.statvfs(tmp_path).f_flag & os.ST_NOATIME
    assert observer.finish() == ({"./sub/requirements.txt", "./src"} if records_times else None)


def signature(read, env=(), **changed):
    files = {**dict.fromkeys(FILES, "old"), **{f"./{name}": h for name, h in changed.items()}}
    listing = {"files": {name: [h, 0o644] for name, h in files.items()}, "links": {}, "folders": []}
    inputs = combined(None, read, ["[ -f extra ] && pip install -r extra torch==$TORCH"])
    return Code(listing, "recipe", dict(env)).signature(inputs)


@pytest.mark.parametrize(
    ("change", "runs_again"),
    [
        ({"train.py": "new"}, False),
        ({"src/a.py": "new"}, False),
        ({"sub/added": "new"}, False),
        ({"env": {"SEED": "1"}}, False),
        ({"sub/requirements.txt": "new"}, True),
        ({"src/added": "new"}, True),
        ({"extra": "new"}, True),
        ({"sub/uv.lock": "new"}, True),
        ({"env": {"TORCH": "2"}}, True),
        ({"env": {"PIP_INDEX_URL": "x"}}, True),
    ],
)
def test_setup_depends_on_what_it_read_listed_or_names(change, runs_again):
    read = {"./sub/requirements.txt", "./src"}
    assert (signature(read, **change) != signature(read)) == runs_again


def test_where_nothing_can_be_observed_any_change_counts():
    assert signature(None, **{"train.py": "new"}) != signature(None)
