"""What a file's own content says: whether it is whole, and which other files it needs."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress

Read = Callable[[int, int], bytes]
"""Takes a size and an offset."""

SQLITE = b"SQLite format 3\0"
_ZIP_END, _ZIP_END_SIZE = b"PK\x05\x06", 22
_LARGEST_JSON = 16 << 20
_LARGEST_INDEX = 256 << 20


def is_whole(path: str, size: int, read: Read) -> bool | None:
    """None if its format cannot tell."""
    head = read(8, 0)
    if head.startswith(b"PK\x03\x04"):  # as torch, Lightning, Keras and `numpy.savez` write
        tail = read(1 << 17, max(size - (1 << 17), 0))
        at = tail.rfind(_ZIP_END)
        comment = int.from_bytes(tail[at + 20 : at + 22], "little")
        return at >= 0 and at + _ZIP_END_SIZE + comment <= len(tail)
    if path.endswith(".safetensors") and read(1, 8) == b"{":
        return _is_whole_safetensors(int.from_bytes(head, "little"), size, read)
    if path.endswith(".json") and size <= _LARGEST_JSON:
        with suppress(ValueError, RecursionError):
            return isinstance(json.loads(read(size, 0)), (dict, list)) or None
    return None


def _is_whole_safetensors(header_size: int, size: int, read: Read) -> bool | None:
    try:
        header = json.loads(read(min(header_size, size, _LARGEST_INDEX), 8))
        ends = [each["data_offsets"][1] for name, each in header.items() if name != "__metadata__"]
    except (ValueError, KeyError, TypeError, IndexError):
        return False
    if size < 8 + header_size + max(ends, default=0):
        return False
    return any(read(64, max(size - 64, 0))) or None  # a writer may set the length first


def needs(path: str, size: int, read: Read) -> tuple[str, ...]:
    """The shards that torch's `.metadata` or Hugging Face's index names."""
    if path.endswith("/.metadata") and size <= _LARGEST_INDEX:
        return tuple(sorted({n.decode() for n in re.findall(rb"__\d+_\d+\.distcp", read(size, 0))}))
    if path.endswith(".index.json") and size <= _LARGEST_JSON:
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            return tuple(sorted(set(map(str, json.loads(read(size, 0))["weight_map"].values()))))
    return ()
