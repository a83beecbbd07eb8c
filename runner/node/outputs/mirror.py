"""Mirrors `MUSTER_OUTPUT_DIR` to the store, a whole file at a time, with the manifest last."""

from __future__ import annotations

import json
import os
import shutil
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .. import disk
from ..paths import AttemptDir, JobKeys
from . import manifests
from .folder_store import ObjectStore
from .manifests import File, Manifest

PARTIAL_LIMIT = 64 << 20
_PARTIAL_EVERY = 30.0
SETTLE = 0.5


def scan(folder: Path) -> dict[str, os.stat_result]:
    found = {}
    for parent, folders, names in os.walk(folder):
        for path in (os.path.join(parent, name) for name in folders + names):
            with suppress(FileNotFoundError):
                seen = os.lstat(path)
                if stat.S_ISREG(seen.st_mode) or stat.S_ISLNK(seen.st_mode):
                    found[os.path.relpath(path, folder)] = seen
    return found


def _version(seen: os.stat_result) -> list[int]:
    return [seen.st_size, seen.st_mtime_ns, seen.st_ino]


class OutputMirror:
    """Keeps the store's copy of one node's output folder up to date."""

    def __init__(self, store: ObjectStore, paths: AttemptDir, node_rank: int) -> None:
        self._store = store
        self._paths = paths
        self._keys = JobKeys(paths.job_id)
        self._key = self._keys.manifest(paths.attempt, node_rank)
        self._manifest = manifests.empty(paths.attempt, node_rank)
        self._inherited: set[str] = set()
        self._stored: dict[str, list[int]] = {}
        self._waiting: set[str] = set()
        self._long_open: set[str] = set()
        self._partials_sent = -_PARTIAL_EVERY

    def clear(self) -> None:
        shutil.rmtree(self._paths.output, ignore_errors=True)
        self._paths.output.mkdir(parents=True, exist_ok=True)

    def restore(self) -> int:
        """Brings back what earlier attempts, on all nodes, left in the store."""
        earlier = [
            m for m in manifests.load(self._store, self._keys) if m["attempt"] < self._paths.attempt
        ]
        files = manifests.merge(earlier)
        manifests.write_out(self._store, self._keys, files, self._paths.output)
        present = scan(self._paths.output)  # setup may be writing there too
        self._stored = {name: _version(present[name]) for name in files.keys() & present}
        self._inherited = set(self._stored)
        disk.write_json(self._paths.restored, self._stored)
        return len(self._stored)

    def take_over(self) -> None:
        """Goes on from where a supervisor that was killed left off."""
        self._stored = disk.read_json(self._paths.restored)
        self._inherited = set(self._stored)
        if text := self._store.get(self._key):
            self._manifest = json.loads(text)
        for name, seen in scan(self._paths.output).items():
            file = self._manifest["files"].get(name)
            if file and [file["size"], file["mtime_ns"]] == _version(seen)[:2]:
                self._stored[name] = _version(seen)

    def send(self, being_written: Callable[[], set[str]], final: bool = False) -> set[str]:
        """One pass. Returns the files that are not in the store as they are now."""
        present = scan(self._paths.output)
        changed = {
            name for name, seen in present.items() if self._stored.get(name) != _version(seen)
        }
        waiting = changed & being_written() if changed else set()
        if not final:
            young = {name for name in changed if time.time() - present[name].st_mtime < SETTLE}
            waiting |= young - self._waiting
        whole = self._upload({name: present[name] for name in changed - waiting}, whole=True)
        waiting = changed - set(whole)
        partial = {}
        if waiting and (final or time.monotonic() - self._partials_sent > _PARTIAL_EVERY):
            self._partials_sent = time.monotonic()
            small = {
                name: present[name] for name in waiting if present[name].st_size <= PARTIAL_LIMIT
            }
            partial = self._upload(small, whole=False)

        # An old checkpoint goes only once a newer one is whole. A log that stays open is not one.
        replaced = bool(whole or final) and not waiting - self._long_open
        gone = {*self._inherited, *self._manifest["files"]} - set(present) if replaced else set()
        kept_partial = {k: v for k, v in self._manifest["partial"].items() if k in waiting}
        manifest = manifests.empty(self._manifest["attempt"], self._manifest["node_rank"])
        manifest["files"] = {
            k: v for k, v in {**self._manifest["files"], **whole}.items() if k not in gone
        }
        manifest["partial"] = {**kept_partial, **partial}
        manifest["deleted"] = sorted(
            {*self._manifest["deleted"], *(gone & self._inherited)} - set(whole)
        )
        self._publish(manifest)

        self._stored = {k: v for k, v in self._stored.items() if k not in gone}
        self._stored.update({name: _version(present[name]) for name in whole})
        self._long_open = waiting if whole else waiting & self._long_open
        self._waiting = waiting
        return waiting

    def _publish(self, manifest: Manifest) -> None:
        if manifest != self._manifest:
            self._store.put(self._key, json.dumps(manifest).encode())
            superseded = objects_of(self._manifest) - objects_of(manifest)
            self._manifest = manifest
            manifests.in_parallel(self._discard, superseded)

    def _discard(self, name: str) -> None:
        with suppress(OSError):
            self._store.delete(self._keys.objects + name)

    def _upload(self, files: dict[str, os.stat_result], whole: bool) -> dict[str, File]:
        sent: dict[str, File] = {}

        def upload(name: str) -> None:
            seen, path = files[name], self._paths.output / name
            entry = File(
                object=None,
                link=None,
                size=seen.st_size,
                mode=stat.S_IMODE(seen.st_mode),
                mtime_ns=seen.st_mtime_ns,
            )
            try:
                if stat.S_ISLNK(seen.st_mode):
                    entry["link"] = os.readlink(path).removeprefix(f"{self._paths.output}/")
                    if entry["link"] != os.readlink(path):  # the folder differs from node to node
                        entry["link"] = os.path.relpath(os.readlink(path), path.parent)
                    sent[name] = entry
                    return
                file = path.open("rb")
            except (FileNotFoundError, PermissionError):
                return
            with file:
                entry["object"] = object_name = os.urandom(16).hex()
                self._store.upload(self._keys.objects + object_name, file, seen.st_size)
                after = os.fstat(file.fileno())
            if _version(after) == _version(seen) or (not whole and after.st_size > seen.st_size):
                sent[name] = entry
            else:
                self._discard(object_name)

        try:
            manifests.in_parallel(upload, files)
        except OSError:
            manifests.in_parallel(
                self._discard, (f["object"] for f in sent.values() if f["object"])
            )
            raise
        return sent


def objects_of(manifest: Manifest) -> set[str]:
    files = (*manifest["files"].values(), *manifest["partial"].values())
    return {file["object"] for file in files if file["object"]}
