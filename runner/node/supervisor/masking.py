"""Hides secrets in a stream, also where one is split between two writes."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from urllib.parse import quote

MASK = b"***"
_SHORTEST_LINE = 8


def _forms(secret: str) -> set[str]:
    """As it is, and as a printed dict, JSON, a URL or `set -x` shows it."""
    once = {
        *(json.dumps(secret, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)),
        *(repr(secret + quotes)[1 : -1 - len(repr(quotes)[1:-1])] for quotes in ("", "'\"")),
    }
    twice = {json.dumps(form)[1:-1] for form in once}
    return {
        secret,
        quote(secret, safe="", errors="surrogateescape"),
        secret.replace("'", "'\\''"),
        *once,
        *twice,
    }


class Masker:
    """A filter that replaces secrets in one stream."""

    def __init__(self, secrets: Iterable[str]) -> None:
        forms = (form for secret in secrets for form in _forms(secret.strip()))
        values = {form.encode("utf-8", "surrogateescape") for form in forms} - {b""}
        # A key file's lines are secret one by one, however the program joins them.
        lines = {line.strip() for value in values for line in value.splitlines()}
        values |= {line for line in lines if len(line) >= _SHORTEST_LINE}
        self._values = sorted(values, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._values)))
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        """What can be shown now. An end that may be the start of a secret is held back."""
        if not self._values:
            return data
        data = self._held + data
        cut = self._undecided_from(data)
        for match in self._pattern.finditer(data):
            if match.start() < cut < match.end():
                cut = match.start()
        self._held = data[cut:]
        return self._pattern.sub(MASK, data[:cut])

    def finish(self) -> bytes:
        held, self._held = self._held, b""
        return self._pattern.sub(MASK, held) if held else b""

    def _undecided_from(self, data: bytes) -> int:
        for start in range(max(0, len(data) - len(self._values[0]) + 1), len(data)):
            end = data[start:]
            if any(len(value) > len(end) and value.startswith(end) for value in self._values):
                return start
        return len(data)
