"""What a run of setup depended on, and whether another job would give it the same. Pure."""

from __future__ import annotations

import hashlib
import json
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, TypedDict

from ..protocol import Task

# Nothing can observe a look for a file that is not there, and tools look for these.
_LOOKED_FOR = re.compile(
    r"pyproject\.toml|setup\.(py|cfg)|MANIFEST\.in|(uv|poetry|pixi)\.(lock|toml)|\.python-version"
    r"|GNUmakefile|Makefile|CMakeLists\.txt"
)
_READ_BY_TOOLS = re.compile(
    r"(PIP|UV|CONDA|CMAKE)_\w+|C(XX)?|(C|CXX|LD)FLAGS|CUDA_HOME|TORCH_CUDA_ARCH_LIST|PATH"
)
_OF_ONE_ATTEMPT = ("MUSTER_JOB_ID", "MUSTER_ATTEMPT", "MUSTER_OUTPUT_DIR", "MUSTER_SCRATCH_DIR")


class Inputs(TypedDict):
    """What setup has been seen to depend on."""

    paths: list[str] | None
    """The files that it read or edited, and the folders that it listed. None stands for all."""
    words: list[str]
    """Those of its script and of the scripts that it ran, which may name a file or a variable."""


class Code:
    """A job's files and all else that it gives setup."""

    def __init__(self, listing: Mapping[str, Any], recipe: object, env: Mapping[str, str]) -> None:
        everything = {
            **listing["files"],
            **listing["links"],
            **dict.fromkeys(listing["folders"], ""),
        }
        self.entries = {path: each for path, each in everything.items() if path[0] == "."}
        """Path → a file's hash and mode, a link's target, or "" for an empty folder."""
        self.outside = {path: each for path, each in everything.items() if path[0] != "."}
        self._recipe, self._env = recipe, env

    @cached_property
    def folders(self) -> dict[str, set[str]]:
        """Each folder's names."""
        found: dict[str, set[str]] = {".": set()}
        for path, each in self.entries.items():
            if each == "":
                found.setdefault(path, set())
            while path != ".":
                path, name = posixpath.split(path)
                if name in found.setdefault(path, set()):
                    break
                found[path].add(name)
        return found

    @property
    def files(self) -> list[str]:
        return [path for path, each in self.entries.items() if isinstance(each, list)]

    @property
    def packages(self) -> list[str]:
        """The names of its top Python packages, by which another checkout of it is known."""
        found = {posixpath.dirname(path) for path in self.entries if path.endswith("/__init__.py")}
        top = (posixpath.split(path) for path in found)
        return sorted({name for above, name in top if above not in found} - {".", "test", "tests"})

    def signature(self, inputs: Inputs) -> str:
        """It is the same for two jobs if setup would do the same for both."""
        words = set(inputs["words"])
        paths = [*self.entries, *self.folders] if inputs["paths"] is None else inputs["paths"]
        read = {
            path: [self.entries.get(path), sorted(self.folders.get(path, ()))] for path in paths
        }
        links = {path: each for path, each in self.entries.items() if isinstance(each, str)}
        named = sorted(
            path
            for path in (*self.entries, *self.folders)
            if (name := posixpath.basename(path)) in words or _LOOKED_FOR.fullmatch(name)
        )
        env = {
            n: value for n, value in self._env.items() if n in words or _READ_BY_TOOLS.fullmatch(n)
        }
        return digest([self._recipe, self.outside, read, links, named, env])


def code_of(task: Task, listing: Mapping[str, Any]) -> Code:
    image = task["container"] and task["container"]["image"]
    env = {
        **task["env"],
        **dict.fromkeys(_OF_ONE_ATTEMPT, f"{task['job_id']}.{task['attempt']}"),
        "MUSTER_NODE_RANK": str(task["node_rank"]),
        "MUSTER_NUM_NODES": str(len(task["nodes"])),
    }
    return Code(listing, [task["setup"] and task["setup"]["script"], task["activate"], image], env)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def is_script(path: str) -> bool:
    return path.endswith((".sh", ".bash", "/Makefile", "/setup.py"))


def words_in(texts: Iterable[str]) -> set[str]:
    """Also the name alone of `${NAME-default}`."""
    return {word for text in texts for word in re.findall(r"(?<=\$\{)\w+|[\w.-]+", text)}


def combined(earlier: Inputs | None, paths: Collection[str] | None, texts: Iterable[str]) -> Inputs:
    """Earlier runs count too, since `make` does not read again what it has built from."""
    # Those of one attempt would make setup run for every job, long after it stopped naming them.
    words = words_in(texts) | set(earlier["words"] if earlier else ()).difference(_OF_ONE_ATTEMPT)
    before = earlier["paths"] if earlier else []
    known = None if paths is None or before is None else sorted({*before, *paths})
    return Inputs(paths=known, words=sorted(words))
