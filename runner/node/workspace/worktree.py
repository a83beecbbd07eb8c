"""A job's own copy of its code. One that a job left as it was is handed on to the next job.

Files are copies, never hard links, so a job may edit them without touching another's. Handing on
makes a launch cost what has changed, and not what there is.
"""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from typing import Any

from .. import disk
from ..paths import AttemptDir
from . import snapshot

_Laid = dict[str, list[Any]]
"""Path in the listing → [hash, mode, inode]. A link has no hash."""


def lay_out(paths: AttemptDir, snapshot_id: str) -> None:
    listing, work = snapshot.listing_of(paths.node, snapshot_id), paths.work
    laid: _Laid = {}
    for name, was in _take_spare(paths).items():
        if listing["files"].get(name) == was[:2]:
            laid[name] = was
        else:
            (work / name).unlink(missing_ok=True)
            with suppress(OSError):
                os.removedirs((work / name).parent)
    files = {name: file for name, file in listing["files"].items() if name not in laid}
    snapshot.write_out(paths.node, {**listing, "files": files}, work)
    for name in (*files, *listing["links"]):
        if name.startswith("./"):
            laid[name] = [*files.get(name, (None, None)), os.lstat(f"{work}/{name}").st_ino]
    disk.write_json(paths.laid_out, {"version": 1, "mode": work.stat().st_mode, "files": laid})


def retire(paths: AttemptDir) -> list[str]:
    """Takes the code away. Returns what the job made or changed, which stays."""
    record = disk.read_json(paths.laid_out)
    if record is None or not paths.work.is_dir():
        return []
    changes = _Changes(paths, record)
    changes.visit(".")
    if changes.made or changes.disturbed:
        for name in changes.untouched:
            with suppress(OSError):
                (paths.work / name).unlink()
        disk.prune_empty(paths.work)
    else:
        _offer_spare(paths, {**record, "files": changes.untouched})
    disk.remove(paths.laid_out)
    return sorted(name[2:] for name in changes.made)


class _Changes:
    """Sorts what is in the folder, and removes what is neither the job's nor fit to hand on."""

    def __init__(self, paths: AttemptDir, record: dict[str, Any]) -> None:
        self._work, self._setups = str(paths.work), str(paths.node.setups)
        self._laid: _Laid = record["files"]
        self._folder_mode = record["mode"]
        self._since = paths.laid_out.stat().st_mtime_ns
        self.made: list[str] = []
        self.untouched: _Laid = {}
        self.disturbed = False

    def visit(self, folder: str) -> None:
        path = f"{self._work}/{folder}"
        try:
            self.disturbed |= os.stat(path).st_mode != self._folder_mode
            for entry in list(os.scandir(path)):
                name = f"{folder}/{entry.name}"
                if not entry.is_dir(follow_symlinks=False):
                    self._sort(name, entry)
                elif entry.name == "__pycache__":
                    shutil.rmtree(entry)
                else:
                    self.visit(name)
                    with suppress(OSError):
                        os.rmdir(entry)
        except OSError:
            self.disturbed = True

    def _sort(self, name: str, entry: os.DirEntry[str]) -> None:
        seen, laid = entry.stat(follow_symlinks=False), self._laid.get(name)
        if laid and laid[2] == seen.st_ino and seen.st_mtime_ns <= self._since:
            # No program can set the change time back, but one clock tick can hide a change.
            if laid[0] and seen.st_ctime_ns < self._since:
                self.untouched[name] = laid
            else:
                os.unlink(entry)
        elif entry.is_symlink() and os.readlink(entry).startswith(self._setups):
            os.unlink(entry)
        elif entry.is_symlink() or entry.is_file():
            self.made.append(name)
        else:
            os.unlink(entry)  # a socket or a pipe


def _offer_spare(paths: AttemptDir, record: dict[str, Any]) -> None:
    """One rename publishes it whole. A node keeps one, so a second is dropped."""
    with suppress(OSError):
        disk.write_json(paths.handed_on / "laid-out", record)
        paths.work.rename(paths.handed_on / "work")
        paths.handed_on.rename(paths.node.spare)
    for folder in (paths.handed_on, paths.work):
        shutil.rmtree(folder, ignore_errors=True)


def _take_spare(paths: AttemptDir) -> _Laid:
    """One rename takes it, so two jobs never share it."""
    laid: _Laid = {}
    if not paths.work.exists():
        with suppress(OSError, ValueError):
            paths.node.spare.rename(paths.handed_on)
            record = disk.read_json(paths.handed_on / "laid-out")
            if record and record["version"] == 1:
                (paths.handed_on / "work").rename(paths.work)
                laid = record["files"]
        shutil.rmtree(paths.handed_on, ignore_errors=True)
    return laid
