"""Reads just enough of a bash script to find its commands, and what is inside quotes. Pure."""

import re
import shlex
from contextlib import suppress
from typing import Literal

Quoting = Literal["", "'", '"', "unknown"]

_PIECE = re.compile(
    r"""\\.|'[^']*(?:'|\Z)|"(?:\\.|[^"\\])*(?:"|\Z)|(?<![^\s;&|(])#[^\n]*|.""", re.DOTALL
)
_KEYWORDS = {"if", "then", "else", "elif", "do", "while", "until", "!", "{"}


def unquoted(script: str) -> str:
    """The script with its quoted text and comments blanked out, at the same length."""
    return _PIECE.sub(
        lambda m: {"#": " ", "'": "_", '"': "_"}.get(m[0][0], "") * len(m[0]) or m[0], script
    )


def quoting_at(script: str, at: int) -> Quoting:
    """How bash reads text at that place. Substitutions and here-documents are not followed."""
    last = [*_PIECE.findall(script[:at] + "x")][-1]
    nested = re.search(r"\$[({']|`|<<", re.sub(r"\$\{\w+\}|\$\([^()'\"]*\)", "", script[:at]))
    if nested or last[0] in "#\\":
        return "unknown"
    return "'" if last[0] == "'" else '"' if last[0] == '"' else ""


def quoted_for(quoting: Quoting, value: str) -> str | None:
    """What to write at such a place for bash to read `value`, or None if that cannot be known."""
    if re.fullmatch(r"[\w@%+=:,./-]+", value):
        return value
    if quoting == "unknown":
        return None if value else ""
    return f"{quoting}{shlex.quote(value)}{quoting}"


def commands(script: str) -> list[tuple[int, list[str]]]:
    """Where each simple command begins, and its words."""
    blanked = unquoted(script.replace("\\\n", "  "))
    if "<<" in blanked:  # the lines that follow are data
        blanked = blanked[: (blanked + "\n").index("\n", blanked.index("<<"))]
    found = []
    for command in re.finditer(r"[^\s;&|()][^\n;&|()]*", blanked):
        with suppress(ValueError):  # bash will judge it
            text = script[command.start() : command.start() + len(command[0].rstrip())]
            words = shlex.split(text.replace("\\\n", " "))
            while words and words[0] in _KEYWORDS:
                words.pop(0)
            found += [(command.start(), words)] * bool(words)
    return found
