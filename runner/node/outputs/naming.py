"""What a path's name makes it: a checkpoint with a step, a log, a pointer or a dataset. Pure."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

_CHECKPOINT = "checkpoint|ckpt|chkpt|ckp|snapshot"
_STEP = rf"{_CHECKPOINT}|step|epoch|iter|iteration|update|ep|save"
_STEP_NUMBER = re.compile(
    rf"(?<![a-z])(?:global)?(?:{_STEP})s?[-_=.]?(\d+)|^(\d+)[-_.]?(?:{_STEP})"
)
_WEIGHTS_NUMBER = re.compile(r"^(?:model|weights|state|net|params|optim|optimizer)[-_.]?(\d+)\.")
_CHECKPOINT_WORD = re.compile(rf"{_CHECKPOINT}|(?<![a-z])(?:last|latest|best)(?![a-z])")
_WEIGHTS = re.compile(
    r"\.(?:pt|pth|ckpt|safetensors|distcp|msgpack|keras|nemo|pdparams)(?:\.|$)"
    r"|(?:model|weights|state|optim|scheduler|params)[^/]*\.(?:bin|pkl|pickle|npz|npy|h5)$"
    r"|(?:model|weights)[^/]*\.(?:zip|tar|tar\.gz|tgz)$"
)
# Numbered siblings that are saved side by side, or that are whole runs.
_NOT_A_STEP = re.compile(
    r"(?:rank|shard|part|node|worker|gpu|device|proc|process|mp|tp|pp|dp|layer|expert|version|run"
    r"|seed|fold|trial|job|exp|experiment|train|class|label|split|chunk|task|sample)s?[-_=.]?\d"
)
# A run's folder is named by its settings, of which its length is one.
_SETTING = re.compile(r"(?<![a-z])(?:(?:epochs|lr|bs|wd|seed|batch_?size)[-_=]?\d|\d+[-_]?epochs)")
_SHARD = re.compile(r"(?:rank|shard|part|node|worker|rng_state)s?[-_=.]?\d|\d-of-\d|\.distcp$")
_LOG = re.compile(r"\.(?:log|out|err|wandb)(?:\.\d+)?$|tfevents|(?:^|[-_.])logs?(?:\.txt)?$")
_TABLE = re.compile(r"\.(?:txt|csv|tsv|jsonl|ndjson)$")
_MEDIA = re.compile(r"\.(?:png|jpe?g|gif|webp|svg|pdf|html|mp4|webm|wav|mp3|flac)$")
_POINTER = re.compile(r"^(?:latest|last|best|current|newest)(?![a-z])|^checkpoint$")
_TEMPORARY = re.compile(  # `temp0.07` is a temperature
    r"(?<![a-z])(?:tmp|temp(?![-_=]?\d\.\d)|incomplete|in[-_]?progress|partial)(?![a-z])|\.part$"
)
_DATASET = re.compile(
    r"(?<![a-z])(?:(?:data|datasets?|downloads?|corpus|cache|hub)(?![a-z])|pretrained/)"
)
# Results are named so too: `resnet_cifar10.pt`, `model.pth.tar`, `predictions.parquet`.
_LIKE_DATASET = re.compile(
    r"(?<![a-z])(?:pretrained|mnist|cifar|imagenet)(?![a-z])"
    r"|\.(?:tar|tgz|gz|bz2|xz|zst|zip|parquet|arrow|tfrecords?)$"
)
_RESULT = re.compile(r"[^a-z](?:result|out|output|run|pred|prediction|submission|final)s?(?![a-z])")
_DONE = re.compile(
    r"(?<![a-z])(?:done|completed?|ready|success|extracted|downloaded|prepared)(?![a-z])"
)
_NUMBER = re.compile(r"[0-9a-f]{16,}|\d+")
_LONGEST_NAME = 255


class Member(NamedTuple):
    """One of a series of numbered siblings, such as `checkpoint-50`."""

    series: str
    """Its path with the digits masked."""
    step: tuple[int, ...]
    path: str
    named: bool
    """Its name says that the number is a step. Otherwise only its siblings can show that."""
    beside: str
    """The folder that holds the series, and any pointer into it."""


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def base_name(path: str) -> str:
    return path.rpartition("/")[2]


def folders_of(paths: Iterable[str]) -> set[str]:
    """Every folder that one of the paths leads through."""
    found: set[str] = set()
    for path in paths:
        while (path := parent(path)) and path not in found:
            found.add(path)
    return found


def with_suffix(path: str, suffix: str) -> str:
    """A name that would be too long for a disk is cut, and a checksum keeps it apart."""
    name = os.fsencode(base_name(path))
    if len(name) + len(suffix) <= _LONGEST_NAME:
        return path + suffix
    kept = name[: _LONGEST_NAME - len(suffix) - 9].decode(errors="ignore")
    return f"{path.removesuffix(base_name(path))}{kept}~{zlib.crc32(name):08x}{suffix}"


def shown(path: str) -> str:
    """A path as the job knows it."""
    root, _, rest = path.partition("/")
    return rest if root == "work" else f"$MUSTER_OUTPUT_DIR/{rest}"


def listed(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - 5:,} more" if len(paths) > 5 else ""
    return ", ".join(map(shown, paths[:5])) + more


def masked(text: str) -> str:
    return _NUMBER.sub("#", text)


def steps_in(name: str) -> tuple[int, ...]:
    return tuple(int(after or before) for after, before in _STEP_NUMBER.findall(name.lower()))


def member_of(path: str, is_folder: bool) -> Member | None:
    """The checkpoint that a path is, or is a part of."""
    if is_folder:
        return _folder_member(path)
    around, name = _folder_member(parent(path)), base_name(path).lower()
    step = steps_in(name)
    if around and around.named:
        # A run's folder may be named by its number of steps, and hold checkpoints of its own.
        if not step or step == around.step[-len(step) :] or not _holds_weights(name):
            return around
        return Member(masked(path), around.step + step, path, True, around.beside)
    if not step and not around and _WEIGHTS.search(name):
        step = tuple(map(int, _WEIGHTS_NUMBER.findall(name)))
    if step and not _MEDIA.search(name) and not _LOG.search(name):
        return Member(_series(path), step, path, True, parent(path))
    return around


@lru_cache(maxsize=4096)
def _folder_member(path: str) -> Member | None:
    if "/" not in path:
        return None
    around, name = _folder_member(parent(path)), base_name(path).lower()
    step = () if _SETTING.search(name) and not says_checkpoint(name) else steps_in(name)
    if around and around.named:
        if not step or step == around.step[-len(step) :]:
            return around
        return Member(masked(path), around.step + step, path, True, around.beside)
    if step:
        return Member(_series(path), step, path, True, parent(path))
    numbers = re.findall(r"\d+", name)
    if around or len(numbers) != 1 or _NOT_A_STEP.search(name) or is_dataset(path):
        return around
    return Member(_series(path), (int(numbers[0]),), path, False, parent(path))


def _series(path: str) -> str:
    """Two runs, such as `version_0` and `version_1`, each have a series of their own."""
    return f"{parent(path)}/{masked(base_name(path))}"


def _holds_weights(name: str) -> bool:
    return bool(_WEIGHTS.search(name) or _CHECKPOINT_WORD.search(name))


def is_weights(path: str) -> bool:
    return bool(_WEIGHTS.search(base_name(path).lower()))


def says_checkpoint(path: str) -> bool:
    return bool(_CHECKPOINT_WORD.search(path.lower()))


def is_checkpoint(path: str) -> bool:
    """Whether a file looks like saved state, and so is never sent behind anything else."""
    lower = path.lower()
    if _CHECKPOINT_WORD.search(lower) or _STEP_NUMBER.search(lower):
        return not _MEDIA.search(lower) and not _LOG.search(base_name(lower))
    return is_weights(lower) and not _DATASET.search(lower)


def is_shard(path: str) -> bool:
    return bool(_SHARD.search(base_name(path).lower()))


def is_log(path: str) -> bool:
    return bool(_LOG.search(base_name(path).lower()))


def is_table(path: str) -> bool:
    """Text that scripts commonly write a line at a time, but may also rewrite."""
    return bool(_TABLE.search(path.lower())) and not says_checkpoint(base_name(path))


def is_pointer(path: str) -> bool:
    return bool(_POINTER.search(base_name(path).lower()))


def is_temporary(path: str) -> bool:
    return bool(_TEMPORARY.search(base_name(path).lower()))


def is_dataset(path: str) -> bool:
    if _DATASET.search(lower := path.lower()):
        return True
    return bool(_LIKE_DATASET.search(lower)) and not (_RESULT.search(lower) or is_weights(lower))


def is_done_marker(path: str) -> bool:
    """Such as `data.done`, by which a script knows that it need not download again."""
    return bool(_DONE.search(base_name(path).lower()))
