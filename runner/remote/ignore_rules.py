"""Rules in git's ignore syntax, for `.musterignore` and wherever git cannot be asked.

They are matched one folder at a time, as git does. A library that matches whole paths lets a
folder's rule decide for the files in it, and cannot say whether a folder is worth entering.
"""

import json
import os
import re
import string
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import NamedTuple

_ANY_FOLDERS = b"**"
_TOKEN = re.compile(rb"\\.|\*+|\[[!^]?+\]?+(?:\[:\w*:\]|\\.|[^]\\])*+\]|.", re.S)
_MEMBER = re.compile(rb"\[:(\w*):\]|(\\.|.)(?:-(\\.|.))?", re.S)
_CLASSES = {
    b"alnum": rb"0-9A-Za-z",
    b"alpha": rb"A-Za-z",
    b"blank": rb" \t",
    b"cntrl": rb"\x00-\x1f\x7f",
    b"digit": rb"0-9",
    b"graph": rb"!-~",
    b"lower": rb"a-z",
    b"print": rb" -~",
    b"punct": re.escape(string.punctuation).encode(),
    b"space": rb" \t\n\r",
    b"upper": rb"A-Z",
    b"xdigit": rb"0-9A-Fa-f",
}
_NOTHING = rb"(?!)"


class Rule(NamedTuple):
    """One line of an ignore file."""

    source: str
    line: int
    text: str
    parts: tuple[bytes, ...]
    """A glob for each level below the file's folder."""

    @property
    def keeps(self) -> bool:
        return self.text.startswith("!")

    @property
    def names_something(self) -> bool:
        """Whether it picks files by their name, as `!.env` does and `!src/*` does not."""
        return bool(self.parts[-1].strip(b"*.?"))


def as_git_reads(data: bytes) -> bytes:
    """An ignore file's content in UTF-8 with plain line ends, where it was not already."""
    if b"\0" in data:  # PowerShell's `>` writes UTF-16
        data = data.decode(json.detect_encoding(data), "replace").encode()
    return data if b"\n" in data else data.replace(b"\r", b"\n")


def parse(data: bytes, source: str) -> list[Rule]:
    rules = []
    for number, line in enumerate(data.removeprefix(b"\xef\xbb\xbf").split(b"\n"), 1):
        line = line.removesuffix(b"\r")
        text = line.rstrip(b" ")
        if text != line and (len(text) - len(text.rstrip(b"\\"))) % 2:
            text += b" "
        pattern = text.removeprefix(b"!").removesuffix(b"/")
        if not pattern or text.startswith(b"#"):
            continue
        globs = _levels(pattern.removeprefix(b"/")) if b"/" in pattern else [b"**", pattern]
        parts = [_ANY_FOLDERS if re.fullmatch(rb"\*\*+", glob) else glob for glob in globs]
        if parts[-1] == _ANY_FOLDERS:
            parts.append(b"*")
        rules.append(Rule(source, number, os.fsdecode(text), tuple(parts)))
    return rules


def _levels(pattern: bytes) -> list[bytes]:
    """Splits at slashes, but not at one in brackets, as in `[^/]*`."""
    levels: list[list[bytes]] = [[]]
    for token in _TOKEN.findall(pattern):
        if token in (b"/", b"\\/"):
            levels.append([])
        else:
            levels[-1].append(token)
    return [b"".join(level) for level in levels]


class Rules:
    """The rules that apply in one folder, weakest first, each with the part that is next."""

    def __init__(self, places: Iterable[tuple[Rule, int]] = ()) -> None:
        self._places: dict[tuple[Rule, int], None] = {}
        for rule, at in places:
            self._places[rule, at] = None
            while rule.parts[at] == _ANY_FOLDERS:
                at += 1
                self._places[rule, at] = None
        self._here = [rule for rule, at in reversed(self._places) if at == len(rule.parts) - 1]
        self._steps = [
            (rule, at)
            for rule, at in self._places
            if at < len(rule.parts) - 1 and rule.parts[at] != _ANY_FOLDERS
        ]
        self._inside: dict[tuple[tuple[Rule, int], ...], Rules] = {}

    def __bool__(self) -> bool:
        return bool(self._places)

    def plus(self, rules: list[Rule]) -> "Rules":
        return Rules([*self._places, *((rule, 0) for rule in rules)]) if rules else self

    def inside(self, folder: str) -> "Rules":
        name = os.fsencode(folder)
        taken = tuple((r, at) for r, at in self._steps if _any_of((r.parts[at],)).fullmatch(name))
        if taken not in self._inside:
            places = [
                (rule, at + ((rule, at) in taken))
                for rule, at in self._places
                if rule.parts[at] == _ANY_FOLDERS or (rule, at) in taken
            ]
            below = Rules(places)
            self._inside[taken] = self if list(below._places) == list(self._places) else below
        return self._inside[taken]

    def match(self, name: str, is_folder: bool) -> Rule | None:
        """The rule that decides for an entry of this folder."""
        if not self._here:
            return None
        rules, regex = self._for_folders if is_folder else self._for_files
        found = regex.fullmatch(os.fsencode(name))
        return rules[found.lastindex - 1] if found and found.lastindex else None

    def sparing(self, folder: str) -> "Rules":
        """These rules, less those that hide `folder`."""
        rules = self
        while (hiding := rules.match(folder, True)) and not hiding.keeps:
            rules = Rules(place for place in rules._places if place[0] != hiding)
        return rules

    @cached_property
    def aimed(self) -> "Rules":
        """These rules, less the `!` ones that apply anywhere and so would search every dataset."""
        return Rules(
            (rule, at)
            for rule, at in self._places
            if not (rule.keeps and at < 2 and rule.parts[0] == _ANY_FOLDERS)
        )

    def kept_names(self) -> set[str] | None:
        """The entries that a `!` rule may keep or lead into, or None if it could be any."""
        globs = {
            rule.parts[at]
            for rule, at in self._places
            if rule.keeps and (at or rule.parts[0] != _ANY_FOLDERS)
        }
        return None if any(map(_is_glob, globs)) else set(map(os.fsdecode, globs))

    def hiding_all(self) -> tuple[Rule, set[str]] | None:
        """A rule such as `data/*` that hides every entry, with the names that escape it."""
        names: set[str] = set()
        for rule in self._here:
            if rule.keeps:
                if _is_glob(rule.parts[-1]):
                    return None
                names.add(os.fsdecode(rule.parts[-1]))
            elif rule.parts[-1] == b"*" and not rule.text.endswith("/"):
                return rule, names
        return None

    @cached_property
    def _for_folders(self) -> tuple[list[Rule], re.Pattern[bytes]]:
        return self._here, _any_of(tuple(rule.parts[-1] for rule in self._here))

    @cached_property
    def _for_files(self) -> tuple[list[Rule], re.Pattern[bytes]]:
        rules = [rule for rule in self._here if not rule.text.endswith("/")]
        return rules, _any_of(tuple(rule.parts[-1] for rule in rules))


def _is_glob(part: bytes) -> bool:
    return bool(re.search(rb"[*?[\\]", part))


@lru_cache(maxsize=4096)
def _any_of(globs: tuple[bytes, ...]) -> re.Pattern[bytes]:
    """A regex whose one matching group tells the first glob that fits."""
    return re.compile(b"|".join(_regex(glob) + rb"\Z()" for glob in globs) or _NOTHING, re.S)


def _regex(glob: bytes) -> bytes:
    pieces = [b""]
    for token in _TOKEN.findall(glob):
        if token in (b"[", b"\\"):  # git passes over a pattern that it cannot read
            return _NOTHING
        if token.startswith(b"*"):
            pieces.append(b"")
        elif token.startswith(b"["):
            pieces[-1] += _one_of(token[1:-1])
        else:
            pieces[-1] += b"." if token == b"?" else re.escape(token[-1:])
    # Atomic groups, so that many stars do not take exponential time.
    middle = b"".join(b"(?>.*?%s)" % piece for piece in pieces[1:-1])
    return pieces[0] + middle + (b".*" + pieces[-1] if pieces[1:] else b"")


def _one_of(members: bytes) -> bytes:
    negated = members.startswith((b"!", b"^"))
    ranges = b""
    for named, first, last in _MEMBER.findall(members[negated:]):
        if first:
            ranges += b"\\x%02x-\\x%02x" % (first[-1], max(first[-1], (last or first)[-1]))
        elif named in _CLASSES:
            ranges += _CLASSES[named]
        else:
            return _NOTHING
    return b"[%s%s]" % (b"^" * negated, ranges)
