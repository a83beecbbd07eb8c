import os
import time

import pytest

from runner.node.outputs import manifests
from runner.node.outputs.folder_store import FolderObjects
from runner.node.outputs.mirror import OutputMirror
from runner.node.paths import JobKeys, NodeDir

KEYS = JobKeys("job")


class Node:
    def __init__(self, folder, store, attempt=0, rank=0):
        paths = NodeDir(folder / f"node{rank}").attempt("job", attempt)
        self.folder, self.outputs = paths.output, OutputMirror(store, paths, rank)
        self.outputs.restore()

    def write(self, name, text="whole"):
        (self.folder / name).write_text(text)
        os.utime(self.folder / name, (time.time() - 5,) * 2)

    def send(self, *open_files, final=False):
        return self.outputs.send(lambda: set(open_files), final)

    def files(self):
        return {file.name: file.read_text() for file in self.folder.iterdir()}


@pytest.fixture
def store(tmp_path):
    return FolderObjects(tmp_path / "store")


def stored(store):
    return sorted(manifests.merge(manifests.load(store, KEYS)))


def test_a_restore_merges_every_node_and_keeps_deletions_across_attempts(tmp_path, store):
    for rank in (0, 1):
        node = Node(tmp_path, store, 0, rank)
        node.write(f"shard{rank}")
        node.write("shared", f"from {rank}")
        node.send()
    first, second = Node(tmp_path, store, 1, 0), Node(tmp_path, store, 1, 1)
    assert second.files() == {"shard0": "whole", "shard1": "whole", "shared": "from 0"}
    (first.folder / "shard1").unlink()
    first.write("newer")
    second.write("shared", "rewritten")
    first.send()
    second.send()
    assert Node(tmp_path, store, 2).files() == {
        "shard0": "whole",
        "newer": "whole",
        "shared": "rewritten",
    }


def test_an_old_checkpoint_stays_until_a_newer_one_is_whole_whatever_logs_are_open(tmp_path, store):
    node = Node(tmp_path, store)
    node.write("log")
    node.write("step-1")
    node.send("log")
    (node.folder / "step-1").unlink()
    node.send("log")
    assert stored(store) == ["step-1"]
    node.write("step-2", "half")
    node.write("metrics")
    node.send("log", "step-2")
    assert stored(store) == ["metrics", "step-1"]
    node.write("step-2")
    node.send("log")
    assert stored(store) == ["metrics", "step-2"]
    assert len(list(store.list(KEYS.objects))) == 3  # those two, and the log's partial copy


def test_a_file_that_changes_while_it_is_sent_is_not_taken(tmp_path, store, monkeypatch):
    node, upload = Node(tmp_path, store), store.upload
    node.write("weights", "first")
    node.send()
    node.write("weights", "second")

    def overwritten_meanwhile(*arguments):
        upload(*arguments)
        (node.folder / "weights").write_text("th")

    monkeypatch.setattr(store, "upload", overwritten_meanwhile)
    assert node.send() == {"weights"}
    assert Node(tmp_path, store, 1, 1).files() == {"weights": "first"}


def test_a_failed_upload_changes_nothing(tmp_path, store, monkeypatch):
    node, upload = Node(tmp_path, store), store.upload
    node.write("a")
    node.write("b", "too long")

    def failing(key, file, size):
        if size > 5:
            raise OSError("gone")
        upload(key, file, size)

    monkeypatch.setattr(store, "upload", failing)
    with pytest.raises(OSError, match="gone"):
        node.send()
    assert list(store.list("")) == []


@pytest.mark.parametrize("name", ["../escaped", "/escaped", "link/escaped"])
def test_a_manifest_cannot_write_outside_the_folder(tmp_path, store, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "link").symlink_to(tmp_path)
    file = {"object": None, "link": "x", "size": 0, "mode": 0, "mtime_ns": 0}
    with pytest.raises(ValueError, match="leads outside"):
        manifests.write_out(store, KEYS, {name: file}, tmp_path / "out")
