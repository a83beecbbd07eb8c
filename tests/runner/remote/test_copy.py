import asyncio
import os

import pytest

from runner import AsyncCluster, BadInput, Cluster
from tests import rig
from tests.rig import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hosts():
    with rig.LoopbackHosts(2) as made:
        for node in made:
            with open(node.home / ".bashrc", "a") as script:
                script.write("printf 'Welcome!'; printf 'Quota is low' >&2\n")
        yield made


@pytest.fixture
def cluster(hosts):
    with Cluster.from_hosts(hosts.hostfile, ssh_config=hosts.ssh_config) as opened:
        yield opened


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "my $tree"
    (root / "sub" / "empty").mkdir(parents=True)
    (root / "sub" / "big").write_bytes(os.urandom((3 << 20) + 1))
    (root / os.fsdecode(b"odd \xff\n'name")).touch(mode=0o600)
    (root / "run.sh").write_text("#!/bin/sh\n")
    (root / "run.sh").chmod(0o751)
    (root / "link").symlink_to("sub/big")
    (root / "dangling").symlink_to("/no/such/place")
    (root / "sub").chmod(0o750)
    return root


def described(root):
    def one(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.stat().st_mode, path.stat().st_mtime_ns, path.is_file() and path.read_bytes()

    return {path.relative_to(root): one(path) for path in root.rglob("*")}


def test_a_tree_goes_there_and_back_unchanged(cluster, hosts, tree, tmp_path):
    for _ in range(2):
        sent = cluster.put(tree)
        fetched = cluster.get(f"~/{tree.name}", tmp_path / "out")
        for node, there, back in zip(hosts, sent, fetched, strict=True):
            assert (there.error, back.error, there.files, back.files) == (None, None, 5, 5)
            assert there.path == str(node.home / tree.name)
            assert back.path == str(tmp_path / "out" / node.name / tree.name)
            assert described(node.home / tree.name) == described(tree)
            assert described(tmp_path / "out" / node.name / tree.name) == described(tree)


@pytest.mark.parametrize(
    ("destination", "lands"),
    [("renamed", "renamed"), ("a/new/", "a/new/run.sh"), (".ssh", ".ssh/run.sh"), ("~/b/c", "b/c")],
)
def test_a_file_lands_where_cp_would_put_it(cluster, hosts, tree, destination, lands):
    cluster.put(tree / "run.sh", destination, on="node1")
    assert (hosts[1].home / lands).read_text() == "#!/bin/sh\n"
    assert not (hosts[0].home / lands).exists()


def test_nodes_that_share_a_disk_make_one_copy(cluster, tree, tmp_path):
    assert [copy.error for copy in cluster.put(tree, tmp_path / "shared")] == [None, None]
    assert described(tmp_path / "shared").keys() == described(tree).keys()


def test_a_node_without_the_file_is_named_and_leaves_no_folder(cluster, hosts, tmp_path):
    (hosts[1].home / "only-here").write_text("1")
    missing, found = cluster.get("only-here", tmp_path / "out")
    assert (missing.exit_code, found.exit_code) == (2, 0)
    assert "node0" in missing.error
    assert "only-here: No such file" in missing.error
    assert os.listdir(tmp_path / "out") == ["node1"]


def test_a_node_that_cannot_write_says_why(cluster, hosts, tree):
    (hosts[0].home / "taken").touch()
    blocked, fine = cluster.put(tree, "taken/inside/")
    assert (blocked.exit_code, fine.exit_code) == (125, 0)
    assert "Not a directory" in blocked.error


def test_pipes_are_skipped_and_named(cluster, tree):
    os.mkfifo(tree / "pipe")
    assert cluster.put(tree, "with-pipe", on="node0")[0].skipped == (str(tree / "pipe"),)


@pytest.mark.parametrize("direction", ["put", "get"])
@pytest.mark.parametrize("ending", ["cancel", "cut"])
def test_an_interrupted_copy_leaves_the_old_file(hosts, tmp_path, direction, ending):
    huge, folder = tmp_path / "huge", tmp_path / "node0"
    with huge.open("wb") as file:
        file.truncate(20 << 30)
    folder.mkdir()
    (folder / "huge").write_text("old")

    async def main():
        async with AsyncCluster.from_hosts(hosts.hostfile, ssh_config=hosts.ssh_config) as cluster:
            copy, into = (cluster.put, folder) if direction == "put" else (cluster.get, tmp_path)
            copying = asyncio.create_task(copy(huge, into, on="node0"))
            await asyncio.to_thread(wait_for, lambda: len(os.listdir(folder)) > 1)
            copying.cancel() if ending == "cancel" else hosts.cut(0)
            await asyncio.wait([copying])
            assert ending == "cancel" or "connection was lost" in copying.result()[0].error

    try:
        asyncio.run(main())
    finally:
        hosts.heal(0)
    wait_for(lambda: not hosts.processes())
    assert os.listdir(folder) == ["huge"]
    assert (folder / "huge").read_text() == "old"


def test_bad_paths_here_are_refused_before_connecting(cluster, hosts, tree):
    logins = hosts[0].connections()
    for attempt in (
        lambda: cluster.put(tree / "nothing"),
        lambda: cluster.put(tree, ""),
        lambda: cluster.get(""),
        lambda: cluster.get("x", tree / "run.sh" / "under"),
    ):
        with pytest.raises(BadInput):
            attempt()
    assert hosts[0].connections() == logins
