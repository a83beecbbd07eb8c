"""Messages between the runner and an agent, and between supervisors: JSON, then raw bytes."""

from __future__ import annotations

import json
import struct
from collections.abc import Awaitable, Callable
from typing import Any

SIZES = struct.Struct(">II")


def encode(message: object, payload: bytes = b"") -> bytes:
    text = json.dumps(message).encode()
    return SIZES.pack(len(text), len(payload)) + text + payload


async def receive(read_exactly: Callable[[int], Awaitable[bytes]]) -> tuple[Any, bytes]:
    text_size, payload_size = SIZES.unpack(await read_exactly(SIZES.size))
    message = json.loads(await read_exactly(text_size))
    return message, await read_exactly(payload_size) if payload_size else b""
