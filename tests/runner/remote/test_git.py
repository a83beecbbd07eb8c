import base64
import http.server
import shutil
import threading

import pytest

from infra.model.job import Git
from runner import BadInput
from runner.remote.git import check_out
from tests.runner.remote.trees import POINTER, committed, git, make, own_git_config, sent


def test_the_token_goes_to_the_server_and_into_no_message_or_file(monkeypatch, tmp_path):
    heard = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.headers["Authorization"])
            self.send_error(404)

    monkeypatch.setenv("TOKEN", "s3cret-token")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with pytest.raises(BadInput) as raised:
            check_out(Git(url=f"http://127.0.0.1:{server.server_port}/r.git", token_secret="TOKEN"))
        server.shutdown()
    assert heard == ["Basic " + base64.b64encode(b"x-access-token:s3cret-token").decode()]
    assert "s3cret" not in str(raised.value)
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == []


@pytest.fixture
def origin(tmp_path, monkeypatch):
    own_git_config(monkeypatch, tmp_path / "home")
    return tmp_path / "origin"


def test_what_is_committed_is_sent_even_if_an_older_checkout_is_cached(origin):
    files = {".gitignore": b"*.log\n", "a.log": b"", ".env": b"", "s/.gitignore": b"*\n"}
    source = Git(url=str(committed(origin, files)))
    folder, commit = check_out(source)
    make(folder.rename(folder.with_name(commit)), {"a.log": POINTER})
    assert sent(check_out(source)[0]) == set(files)


def test_lfs_pointers_without_content_are_refused_and_not_cached(origin, tmp_path):
    committed(origin, {"model.bin": POINTER})
    with pytest.raises(BadInput, match=r"LFS pointers for model\.bin|Cannot fetch"):
        check_out(Git(url=str(origin)))
    assert list((tmp_path / "muster-home").rglob("model.bin")) == []


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs")
def test_lfs_files_arrive_with_their_content_also_in_a_submodule(origin, tmp_path):
    files = {".gitattributes": b"*.bin filter=lfs -text\n", "model.bin": b"weights"}
    git(tmp_path, "lfs", "install", "--skip-repo")
    git(committed(origin, files), "submodule", "add", committed(tmp_path / "lib", files), "lib")
    git(origin, "commit", "-qm", "Add lib")
    git(tmp_path, "config", "--global", "--remove-section", "filter.lfs")
    folder, _ = check_out(Git(url=str(origin)))
    assert [(folder / name).read_bytes() for name in ("model.bin", "lib/model.bin")] == [
        b"weights"
    ] * 2


def test_a_deep_commit_meets_the_limit_before_it_is_checked_out(origin):
    blob = git(committed(origin, "a"), "rev-parse", "HEAD:a").strip()
    git(origin, "update-index", "--add", "--cacheinfo", f"100644,{blob},{'d/' * 1100}a")
    git(origin, "commit", "-qm", "Go deep")
    with pytest.raises(BadInput, match="limit of 100 folders"):
        check_out(Git(url=str(origin)))
