"""Folders and repositories for the tests of which files are sent."""

import shutil
import subprocess

from runner.remote.workdir import take_snapshot

GIT = shutil.which("git")
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 7\n"


def own_git_config(monkeypatch, home):
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    (home / ".gitconfig").write_text(
        '[user]\nname = a\nemail = a@example.com\n[protocol "file"]\nallow = always\n'
    )
    return home


def git(folder, *words):
    done = subprocess.run([GIT, *map(str, words)], cwd=folder, check=True, capture_output=True)
    return done.stdout.decode()


def make(root, files):
    """`files` maps names to contents, or is a string of names."""
    for name, text in (
        dict.fromkeys(files.split(), b"") if isinstance(files, str) else files
    ).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text)
    return root


def committed(root, files):
    git(make(root, files), "init", "-q", "--template=")
    git(root, "add", "-f", ".")
    git(root, "commit", "-qm", "Begin")
    return root


def sent(workdir, files=None):
    return set(take_snapshot(workdir, files or {}).files.sent)
