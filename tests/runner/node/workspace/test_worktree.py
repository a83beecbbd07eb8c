"""Whatever one job does to its copy of the code, the next gets exactly what was sent."""

import io
import itertools
import os
import time

import pytest

from runner.node.paths import NodeDir
from runner.node.workspace import snapshot, worktree
from runner.remote import sync
from runner.remote.workdir import take_snapshot


class Project:
    def __init__(self, folder):
        self.source, self.node = folder / "source", NodeDir(folder / "node")
        self._jobs = itertools.count()
        for name in ("a/x", "b/x", "top"):
            (self.source / name).parent.mkdir(parents=True, exist_ok=True)
            (self.source / name).write_text(name)
        (self.source / "empty").mkdir()
        (self.source / "link").symlink_to("top")

    def start(self):
        taken, pack = take_snapshot(self.source, {}), io.BytesIO()
        sync.pack(taken, [taken.id, *taken.sources], pack)
        snapshot.unpack(self.node, io.BytesIO(pack.getvalue()))
        paths = self.node.attempt(str(next(self._jobs)), 0)
        paths.root.mkdir(parents=True)
        worktree.lay_out(paths, taken.id)
        for step in (paths.laid_out.touch, lambda: None):
            time.sleep(0.012)  # file times move in ticks
            step()
        assert contents(paths.work) == contents(self.source)
        return paths


def contents(folder):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.stat().st_mode, path.is_file() and path.read_text()

    return {str(path.relative_to(folder)): describe(path) for path in folder.rglob("*")}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("MUSTER_HOME", str(tmp_path / "home"))
    return Project(tmp_path)


def test_the_next_job_copies_only_what_changed_and_two_jobs_never_share(project):
    first = project.start()
    (first.work / "a" / "__pycache__").mkdir()
    (first.work / "a" / "__pycache__" / "x.pyc").touch()
    written = (first.work / "a/x").stat().st_mtime_ns
    assert worktree.retire(first) == []
    assert not first.work.exists()
    (project.source / "b/x").unlink()
    (project.source / "b").rmdir()
    (project.source / "b").write_text("a folder became a file")
    (project.source / "top").chmod(0o700)
    second, third = project.start(), project.start()
    assert (second.work / "a/x").stat().st_mtime_ns == written
    assert (third.work / "a/x").stat().st_mtime_ns != written
    assert worktree.retire(second) == worktree.retire(third) == []
    assert [os.listdir(each.job) for each in (second, third)] == [["attempt-0"]] * 2


def edit_and_hide(work):
    before = (work / "top").stat()
    (work / "top").write_text("pot")
    os.utime(work / "top", ns=(before.st_atime_ns, before.st_mtime_ns))


def swap_folders(work):
    for old, new in ("ac", "ba", "cb"):
        (work / old).rename(work / new)


@pytest.mark.parametrize(
    ("deed", "kept"),
    [
        (lambda work: (work / "a/new").write_text("result"), ["a/new"]),
        (lambda work: (work / "top").write_text("edited"), ["top"]),
        (lambda work: (work / "a/x").unlink(), []),
        (lambda work: (work / "top").chmod(0o400), []),
        (lambda work: (work / "a").chmod(0o711), []),
        (lambda work: (work / "made/empty").mkdir(parents=True), []),
        (lambda work: os.mkfifo(work / "pipe"), []),
        (edit_and_hide, []),
        (swap_folders, ["a/x", "b/x"]),
    ],
)
def test_what_a_job_did_stays_with_it_and_never_reaches_the_next(project, deed, kept):
    first = project.start()
    deed(first.work)
    assert worktree.retire(first) == kept
    assert (
        sorted(str(p.relative_to(first.work)) for p in first.work.rglob("*") if p.is_file()) == kept
    )
    project.start()
