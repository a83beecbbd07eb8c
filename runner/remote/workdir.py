"""Lists and hashes the files that a job takes with it."""

import hashlib
import json
import os
import posixpath
import stat
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from infra.model.errors import BadInput
from infra.model.paths import muster_home
from runner.node import disk
from runner.text import format_bytes

MOST_BYTES = 1 << 30
MOST_FILES = 100_000
_NEVER_SENT = {".git", ".pulumi", "__pycache__"}
_TRIM = "List what the job does not need in .musterignore. Fetch data in `setup`, or mount it."

_Rules = list[tuple[str, GitIgnoreSpec]]


@dataclass(frozen=True)
class Snapshot:
    """A job's files at one moment, listed by the hashes of their contents."""

    id: str
    listing: bytes
    """As `runner/node/workspace/snapshot.py` reads it."""
    sources: dict[str, str]
    """Hash → a local file with that content."""
    hashes: dict[str, str]
    """Path in the working directory → hash. Links and empty folders have an empty one."""


def take_snapshot(workdir: Path, files: Mapping[str, str]) -> Snapshot:
    if not workdir.is_dir():
        raise BadInput(f"The working directory {workdir} does not exist.", "Check `workdir`.")
    found = dict(_limited(_entries(workdir, files), workdir))
    regular = {name: entry for name, entry in found.items() if stat.S_ISREG(entry[1].st_mode)}
    if (total := sum(seen.st_size for _, seen in regular.values())) > MOST_BYTES:
        largest = sorted(regular, key=lambda name: -regular[name][1].st_size)[:5]
        lines = "".join(
            f"\n  {format_bytes(regular[n][1].st_size):>10}  {n.removeprefix('./')}"
            for n in largest
        )
        raise BadInput(
            f"{workdir} holds {format_bytes(total)}, and the limit is 1 GiB. "
            f"The largest files:{lines}",
            _TRIM,
        )
    digests = _hash_all(workdir, regular)
    listing = {
        "version": 1,
        "files": {
            name: [digests[name], seen.st_mode & 0o777] for name, (_, seen) in regular.items()
        },
        "links": {
            name: _link(path, workdir)
            for name, (path, seen) in found.items()
            if stat.S_ISLNK(seen.st_mode)
        },
        "folders": sorted(name for name, (_, seen) in found.items() if stat.S_ISDIR(seen.st_mode)),
    }
    text = json.dumps(listing, sort_keys=True).encode()
    return Snapshot(
        id=hashlib.sha256(text).hexdigest(),
        listing=text,
        sources={digests[name]: path for name, (path, _) in regular.items()},
        hashes={name[2:]: digests.get(name, "") for name in found if name.startswith("./")},
    )


_Entry = tuple[str, tuple[str, os.stat_result]]


def _entries(workdir: Path, files: Mapping[str, str]) -> Iterator[_Entry]:
    yield from _walk(str(workdir), ".", *_inherited_rules(workdir))
    for remote, local in files.items():
        path, name = os.path.expanduser(local), posixpath.normpath(remote)
        if name.split("/")[0] == "..":
            raise BadInput(
                f"`files` leads out of the working directory with {remote}.",
                "Begin it with / or ~/.",
            )
        if not (name.startswith(("/", "~/")) or name in ("~", ".")):
            name = f"./{name}"
        if os.path.isdir(path):
            yield from _walk(os.path.abspath(path), name.rstrip("/"), [], [])
        elif os.path.isfile(path):
            into_folder = remote.endswith("/") or name in ("~", ".")
            name = f"{name.rstrip('/')}/{os.path.basename(path)}" if into_folder else name
            yield name, (path, os.stat(path))
        else:
            raise BadInput(
                f"`files` names {local}, which does not exist.", "It maps remote: local."
            )


def _limited(entries: Iterator[_Entry], workdir: Path) -> Iterator[_Entry]:
    try:
        for count, entry in enumerate(entries):
            if count == MOST_FILES:
                raise BadInput(
                    f"{workdir} holds more than the limit of {MOST_FILES:,} files.", _TRIM
                )
            yield entry
    except OSError as error:
        raise BadInput(f"Cannot read {error.filename}: {error.strerror}.", _TRIM) from None


def _rules_in(folder: str, name: str) -> _Rules:
    path = Path(folder, name)
    if not path.is_file():
        return []
    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data), "replace")  # PowerShell's `>` writes UTF-16
    patterns: list[Any] = []
    for line in text.splitlines():
        with suppress(ValueError):  # git passes over a pattern that it cannot read
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return [(folder.rstrip("/") + "/", GitIgnoreSpec(patterns))]


def _inherited_rules(workdir: Path) -> tuple[_Rules, _Rules]:
    """Those of the folders above, up to the repository's root, unless they hide all of it."""
    root = next(
        (folder for folder in (workdir, *workdir.parents) if (folder / ".git").exists()), workdir
    )
    above = [str(folder) for folder in reversed(workdir.parents) if folder.is_relative_to(root)]

    def inherited(name: str) -> _Rules:
        rules = [rule for folder in above for rule in _rules_in(folder, name)]
        return [] if _is_ignored(f"{workdir}/", rules) else rules

    return inherited(".gitignore"), inherited(".musterignore")


def _is_ignored(path: str, rules: _Rules) -> bool:
    verdicts = (spec.check_file(path[len(base) :]).include for base, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _walk(folder: str, name: str, git: _Rules, ours: _Rules) -> Iterator[_Entry]:
    """Lists what is not ignored. `.musterignore` comes last, so it can undo `.gitignore`."""
    git, ours = git + _rules_in(folder, ".gitignore"), ours + _rules_in(folder, ".musterignore")
    entries = list(os.scandir(folder))
    if not entries and name != ".":
        yield name, (folder, os.stat(folder))
    for entry in entries:
        is_folder = entry.is_dir(follow_symlinks=False)
        if entry.name in _NEVER_SENT or _is_ignored(entry.path + "/" * is_folder, git + ours):
            continue
        if entry.is_dir() and (
            os.path.exists(f"{entry.path}/pyvenv.cfg") or entry.path == str(muster_home())
        ):
            continue  # a virtual environment works only where it was made
        if is_folder:
            yield from _walk(entry.path, f"{name}/{entry.name}", git, ours)
        elif entry.is_symlink() or entry.is_file():
            yield f"{name}/{entry.name}", (entry.path, entry.stat(follow_symlinks=False))


def _link(path: str, workdir: Path) -> str:
    target = os.readlink(path)
    inside = os.path.isabs(target) and Path(target).is_relative_to(workdir)
    return os.path.relpath(target, os.path.dirname(path)) if inside else target


def _hash_all(workdir: Path, files: Mapping[str, tuple[str, os.stat_result]]) -> dict[str, str]:
    """Hashes the files, reading only those that have changed since the last launch from here."""
    place = hashlib.sha256(os.fsencode(workdir)).hexdigest()[:16]
    cache_file = muster_home() / "cache" / "hashes-1" / f"{place}.json"
    known: dict[str, str] = {}
    with suppress(OSError, ValueError):
        known = disk.read_json(cache_file) or {}
    digests, remembered, settled = {}, {}, time.time() - 2
    for name, (path, seen) in files.items():
        version = f"{seen.st_ino} {seen.st_size} {seen.st_mtime_ns} {seen.st_ctime_ns}"
        digests[name] = known.get(version) or _hash(path)
        if seen.st_ctime < settled:  # a younger one could change again within one clock tick
            remembered[version] = digests[name]
    if remembered != known:
        with suppress(OSError):
            disk.write_json(cache_file, remembered)
    return digests


def _hash(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.", _TRIM) from None
