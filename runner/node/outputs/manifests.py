"""Which stored objects make up a job's output directory, and writing them back to a disk.

Each node keeps one manifest per attempt, of what it changed since that attempt began. An object
is never overwritten, and a manifest is written after its objects, so it names only whole files.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypedDict, TypeVar

from .. import disk
from ..paths import JobKeys
from ..protocol import parse_versioned
from .folder_store import ObjectStore

VERSION = 1
T = TypeVar("T")
R = TypeVar("R")


class File(TypedDict):
    """One stored file or link."""

    object: str | None
    link: str | None
    size: int
    mode: int
    mtime_ns: int


class Manifest(TypedDict):
    """What one node changed among the outputs in one attempt."""

    version: int
    attempt: int
    """-1 for what `--resume` brought from another job."""
    node_rank: int
    files: dict[str, File]
    partial: dict[str, File]
    """Copies of files that were still being written, such as logs. No restore uses them."""
    deleted: list[str]


def empty(attempt: int, node_rank: int) -> Manifest:
    return Manifest(
        version=VERSION, attempt=attempt, node_rank=node_rank, files={}, partial={}, deleted=[]
    )


def inheritance(files: dict[str, File]) -> bytes:
    """The manifest of what a job has before its first attempt."""
    return json.dumps({**empty(-1, 0), "files": files}).encode()


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    listed = list(items)
    if len(listed) < 2:
        return [work(item) for item in listed]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(work, listed))


def load(store: ObjectStore, keys: JobKeys) -> list[Manifest]:
    texts = in_parallel(store.get, (entry.key for entry in store.list(keys.manifests)))
    return [parse_versioned(text, VERSION) for text in texts if text]


def merge(manifests: Iterable[Manifest]) -> dict[str, File]:
    """A later attempt wins a path; within one attempt, the lower node rank does."""
    ordered = sorted(manifests, key=lambda each: (each["attempt"], -each["node_rank"]))
    files: dict[str, File] = {}
    for attempt in sorted({each["attempt"] for each in ordered}):
        same = [each for each in ordered if each["attempt"] == attempt]
        for path in (path for each in same for path in each["deleted"]):
            files.pop(path, None)
        for each in same:
            files.update(each["files"])
    return files


def write_out(store: ObjectStore, keys: JobKeys, files: Mapping[str, File], folder: Path) -> None:
    root = Path(os.path.realpath(folder))
    root.mkdir(parents=True, exist_ok=True)

    def write(name: str) -> None:
        file, path = files[name], root / name
        # Nodes write manifests, so a name is not trusted to stay inside the folder.
        if ".." in path.parts or not Path(os.path.realpath(path.parent)).is_relative_to(root):
            raise ValueError(f"the stored path {name!r} leads outside {folder}")
        with disk.aside(path) as temporary:
            if file["link"] is not None:
                temporary.symlink_to(file["link"])
                return
            store.download(f"{keys.objects}{file['object']}", temporary, file["size"])
            if temporary.stat().st_size != file["size"]:
                raise ValueError(f"the stored copy of {name!r} is not whole")
            temporary.chmod(file["mode"] & 0o777)
            os.utime(temporary, ns=(file["mtime_ns"], file["mtime_ns"]))

    in_parallel(write, (name for name in files if files[name]["link"] is None))
    for name in files:
        if files[name]["link"] is not None:
            write(name)
