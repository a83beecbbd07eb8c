"""A node's log: a run of frames, each a piece of one rank's stream, exactly as it was written.

A reader's place is a byte offset, the same on the node and in the store, so following resumes
from either with nothing lost or repeated. The store holds the log in pages of a fixed size.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

VERSION = 1
STDOUT, STDERR, NOTE = 1, 2, 3
NO_RANK = -1
"""Output of setup, of a launcher, or of the supervisor itself."""
PAGE = 1 << 20

_HEADER = struct.Struct(">BBiI")


class Frame(NamedTuple):
    """A piece of one rank's stream."""

    stream: int
    rank: int
    data: bytes


def encode(stream: int, rank: int, data: bytes) -> bytes:
    return _HEADER.pack(VERSION, stream, rank, len(data)) + data


def decode(data: bytes) -> tuple[list[Frame], int]:
    """The whole frames that `data` begins with, and the number of bytes that they take."""
    frames = []
    at = 0
    while at + _HEADER.size <= len(data):
        version, stream, rank, size = _HEADER.unpack_from(data, at)
        if version != VERSION:
            raise ValueError(f"log format {version} is not known to this Muster")
        end = at + _HEADER.size + size
        if end > len(data):
            break
        frames.append(Frame(stream, rank, data[end - size : end]))
        at = end
    return frames, at


def whole_size(path: str) -> int:
    """Where the last whole frame ends, in a log whose writer was killed."""
    with open(path, "rb") as file:
        size, at = file.seek(0, 2), 0
        while at + _HEADER.size <= size:
            file.seek(at)
            end = at + _HEADER.size + _HEADER.unpack(file.read(_HEADER.size))[3]
            if end > size:
                break
            at = end
    return at
