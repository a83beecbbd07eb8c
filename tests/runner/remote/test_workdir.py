import json
import os

import pytest

from runner import BadInput
from runner.remote.workdir import take_snapshot


def make(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text)
    return root


def test_ignore_files_are_honoured_from_the_repository_root_down(tmp_path):
    make(
        tmp_path,
        {
            ".git/HEAD": b"",
            ".gitignore": b"\xef\xbb\xbf*.ckpt\r\n# note\r\n/top-only\r\ndata/\r\n",
            "w/.musterignore": b"!keep.ckpt\n*.md\n",
            "w/sub/.gitignore": b"*.log\n!wanted.log\n",
        },
    )
    names = "a.ckpt keep.ckpt top-only data/x a.md a.log sub/a.log sub/wanted.log env/pyvenv.cfg"
    make(tmp_path / "w", dict.fromkeys([*names.split(), "__pycache__/x"], b""))
    sent = set(take_snapshot(tmp_path / "w", {}).hashes)
    assert sent == {
        ".musterignore",
        "sub/.gitignore",
        "keep.ckpt",
        "top-only",
        "a.log",
        "sub/wanted.log",
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32-be", "latin-1"])
def test_an_ignore_file_is_honoured_in_any_encoding(tmp_path, encoding):
    make(tmp_path, {".gitignore": "# café\r\n.env\r\n".encode(encoding), ".env": b"", "a": b""})
    assert set(take_snapshot(tmp_path, {}).hashes) == {".gitignore", "a"}


def test_a_working_directory_that_is_itself_ignored_is_still_sent(tmp_path):
    make(tmp_path, {".git/HEAD": b"", ".gitignore": b"scratch/\n", "scratch/w/t.py": b""})
    assert set(take_snapshot(tmp_path / "scratch" / "w", {}).hashes) == {"t.py"}


def test_modes_links_and_empty_folders_are_listed_and_the_hash_follows_the_content(tmp_path):
    work = make(tmp_path / "w", {"tool": b"one"})
    (work / "tool").chmod(0o755)
    (work / "link").symlink_to(work / "tool")
    (work / "empty").mkdir()
    os.mkfifo(work / "pipe")
    first = take_snapshot(work, {})
    listing = json.loads(first.listing)
    assert (listing["files"]["./tool"][1], listing["links"], listing["folders"]) == (
        0o755,
        {"./link": "tool"},
        ["./empty"],
    )
    assert take_snapshot(work, {}).id == first.id
    (work / "tool").write_bytes(b"two")
    assert take_snapshot(work, {}).id != first.id


def test_a_directory_past_the_limit_is_refused_with_its_largest_files(tmp_path):
    work = make(tmp_path / "w", {"t.py": b"x", "model.bin": b""})
    os.truncate(work / "model.bin", 50 << 30)
    with pytest.raises(
        BadInput, match=r"limit is 1 GiB. The largest files:\n +50.0 GiB  model.bin"
    ):
        take_snapshot(work, {})
