"""What git says about a folder on this machine: what it tracks, and what it ignores."""

import configparser
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from infra.model.errors import BadInput
from runner.remote import git_index

# A hook's variables, which would have git answer for another repository.
_OF_ONE_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


def environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _OF_ONE_REPOSITORY and not name.endswith("_PATHSPECS")
    }


def is_root(folder: str | Path) -> bool:
    return os.path.isfile(f"{folder}/.git") or os.path.isdir(f"{folder}/.git/objects")


def root_of(folder: Path) -> Path:
    """The root of the repository that holds `folder`, or else `folder`."""
    marked = [each for each in (folder, *folder.parents) if os.path.exists(each / ".git")]
    return next(filter(is_root, marked), marked[0] if marked else folder)


def can_ask(root: str) -> bool:
    return is_root(root) and bool(shutil.which("git"))


def tracked(root: str, folder: str) -> list[str]:
    """The paths below `folder` that are in the index. A submodule is one path."""
    if shutil.which("git"):
        return [f"{folder}/{name}" for name in _git(folder, "ls-files", "-z").split("\0")[:-1]]
    own, common = _git_folders(root)
    if not (index := own / "index").exists():
        return []
    hash_size = (
        32 if _setting([common / "config"], "extensions", "objectformat") == "sha256" else 20
    )
    try:
        names = git_index.paths_in(index.read_bytes(), hash_size)
    except ValueError as error:
        raise BadInput(f"Cannot read {index} without git: {error}.", "Install git.") from None
    paths = (os.path.join(root, os.fsdecode(name)) for name in names)
    return [path for path in paths if path.startswith(f"{folder}/")]


def ignored(root: str, paths: list[str]) -> dict[str, tuple[str, int, str]]:
    """Those of `paths` that a rule hides, each with that rule's file, line and text."""
    # The `./` keeps a name that begins with a colon from being read as a pathspec's magic.
    prefix = root.rstrip("/")
    asked = "".join(f".{path[len(prefix) :]}\0" for path in paths)
    words = ("check-ignore", "--no-index", "--verbose", "-z", "--stdin")
    fields = iter(_git(root, *words, stdin=asked).split("\0")[:-1])
    return {
        prefix + path[1:]: (os.path.join(root, source), int(line), text)
        for source, line, text, path in zip(fields, fields, fields, fields, strict=True)
        if not text.startswith("!")
    }


def exclude_files(root: str) -> list[str]:
    """The user's global ignore file, and then the repository's `info/exclude`."""
    config = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git")
    common = _git_folders(root)[1]
    if shutil.which("git"):
        chosen = _git(root, "config", "--path", "core.excludesFile").rstrip("\n")
    else:
        files = [config / "config", Path(os.path.expanduser("~/.gitconfig")), common / "config"]
        chosen = os.path.expanduser(_setting(files, "core", "excludesfile"))
    return [os.path.join(root, chosen or config / "ignore"), f"{common}/info/exclude"]


def _git_folders(root: str) -> tuple[Path, Path]:
    """Where a working tree's index is, and where what it shares with other worktrees is."""
    own = Path(root, ".git")
    if own.is_file():
        own = Path(root, _first_line(own).removeprefix("gitdir: "))
    return own, own / _first_line(own / "commondir") if (own / "commondir").is_file() else own


def _first_line(path: Path) -> str:
    with path.open("rb") as file:
        return os.fsdecode(file.readline(4096)).rstrip("\r\n\0")


def _setting(files: list[Path], section: str, key: str) -> str:
    """A value from git's config files, for when git is not here to give it."""
    parser = configparser.ConfigParser(strict=False, allow_no_value=True, interpolation=None)
    for file in files:
        with suppress(OSError, ValueError, configparser.Error):
            parser.read_file(map(str.strip, file.read_text().splitlines()))
    return (parser.get(section, key, fallback="") or "").strip('"')


def _git(folder: str, *words: str, stdin: str = "") -> str:
    result = subprocess.run(
        ["git", *words],
        cwd=folder,
        env={**environment(), "GIT_FLUSH": "0"},
        input=os.fsencode(stdin),
        capture_output=True,
    )
    if result.returncode not in (0, 1):  # 1 says that nothing was found
        said = " ".join(result.stderr.decode(errors="replace").split()).removeprefix("fatal: ")
        raise BadInput(
            f"git cannot say which files in {folder} belong to the job: {said}",
            "Make `git status` work there.",
        )
    return os.fsdecode(result.stdout)
