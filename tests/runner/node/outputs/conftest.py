import pytest

from runner.node.outputs import rounds
from runner.node.outputs.folder_store import FolderObjects
from tests.runner.node.outputs.folders import StoredJob


class CountingStore(FolderObjects):
    """Counts the bytes of the objects that it is sent."""

    sent = 0

    def put(self, key, data):
        self.sent += len(data) * ("/manifests/" not in key)
        super().put(key, data)

    def upload(self, key, file, size):
        self.sent += size
        super().upload(key, file, size)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "_CLOCK_TICK_NS", 0)  # these tests set every file's time
    return CountingStore(tmp_path / "store")


@pytest.fixture
def job(tmp_path, store):
    """An attempt with one folder."""
    return StoredJob(tmp_path, store)


@pytest.fixture
def pair(tmp_path, store):
    """An attempt on two nodes with separate disks."""
    return StoredJob(tmp_path, store, nodes=2)
