"""Reads text and YAML files as people really save them, within stated limits."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from infra.model.errors import BadInput

MAX_BYTES = 1 << 20
MAX_DEPTH = 40
MAX_VALUES = 100_000

Steps = tuple[str | int, ...]
"""The keys and list positions that lead to a value."""

# A line's indentation, dashes and key, up to its value.
_LAYOUT = re.compile(r"^[- \xa0]*+(?:[^\s#]++(?<=:)[ \xa0]++)?", re.MULTILINE)
# The tags that a file may use, and what each is read as.
_KINDS = {"null": "null", "seq": "seq", "map": "map"}
_KINDS |= dict.fromkeys(("str", "int", "float", "bool", "timestamp"), "str")

_CERTAIN = ["utf_8", "utf_16"]  # `utf_16` is tried only after its byte-order mark
_WIDE = ["utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]


def read_text(path: Path) -> str:
    """The file's text with plain newlines, whatever its UTF encoding and line ends."""
    from charset_normalizer import from_bytes  # late, so that `--help` does not pay for it

    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    if len(data) > MAX_BYTES:
        raise BadInput(
            f"{path} is larger than the limit of 1 MiB.", "Check that it is the right file."
        )
    # Almost any bytes decode as UTF-16, but wide text always has a NUL, in a space or a line end.
    # There is no threshold, since a file that is mostly punctuation is still text.
    encodings = _CERTAIN + _WIDE if b"\0" in data else _CERTAIN
    match = from_bytes(data, cp_isolation=encodings, threshold=math.inf).best()
    if match is None:
        line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        raise BadInput(f"{path}, line {line}: not UTF-8 text.", "Save it as UTF-8.")
    return _unfenced(str(match).replace("\r\n", "\n").replace("\r", "\n"))


def _unfenced(text: str) -> str:
    """Without the Markdown fence around text from a page or a chat. Lines keep their numbers."""
    if not text.lstrip().startswith("```") or not text.rstrip().endswith("\n```"):
        return text
    before, _, rest = text.rstrip().removesuffix("```").partition("```")
    return before + "\n" + rest.partition("\n")[2]


# libyaml is many times faster, and takes a tab after a value as YAML allows.
if TYPE_CHECKING or yaml.__with_libyaml__:
    from yaml import CSafeLoader as _SafeLoader
else:
    from yaml import SafeLoader as _SafeLoader


class _TextLoader(_SafeLoader):
    """Leaves scalars as typed, so `3.10`, `010` and `no` survive. Models convert them."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [rule for rule in rules if rule[0].endswith((":null", ":merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    yaml_constructors = {  # noqa: RUF012
        f"tag:yaml.org,2002:{tag}": yaml.SafeLoader.yaml_constructors[f"tag:yaml.org,2002:{kind}"]
        for tag, kind in _KINDS.items()
    }


@dataclass(frozen=True)
class Document:
    """A parsed YAML file, with each value's line. Every scalar but null is a string."""

    name: str
    data: Any
    lines: Mapping[Steps, int]

    def line_of(self, steps: Steps) -> int:
        """Where the value is set, or else the nearest thing that would hold it."""
        while steps and steps not in self.lines:
            steps = steps[:-1]
        return self.lines.get(steps, 1)


def read_yaml(path: Path) -> Any:
    """The document, with every scalar but null as a string."""
    return parse_yaml(read_text(path), str(path)).data


def parse_yaml(text: str, name: str) -> Document:
    """No error repeats a value, which may be a password."""
    # Web pages lay text out with no-break spaces, which YAML takes for letters.
    text = _LAYOUT.sub(lambda match: match[0].replace("\xa0", " "), text)
    try:
        _check_size(text)
        loader = _TextLoader(text)
        roots = []
        while loader.check_node():
            roots.append(loader.get_node())
        # A stray `---` at either end makes an empty document.
        filled = [root for root in roots if root and not root.tag.endswith(":null")]
        if not filled:
            return Document(name, None, {})
        if len(filled) > 1:
            raise _problem("a second document begins", filled[1].start_mark, "Keep one.")
        _check_nodes(filled[0])
        data = loader.construct_document(filled[0])
        return Document(name, data, dict(_lines(filled[0], ())))
    except yaml.MarkedYAMLError as error:
        raise _explain(error, text.split("\n"), name) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(text.find(chr(error.character)), 0)) + 1
        raise BadInput(
            f"{name}, line {line}: holds a control character.", "Save it as plain text."
        ) from None


def _explain(error: yaml.MarkedYAMLError, lines: list[str], name: str) -> BadInput:
    number = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    problem, fix = str(error.problem), error.note or "Correct the YAML there."
    if "undefined alias" in problem:
        problem, fix = "a value begins with `*`, but names no anchor", "Put it in quotes."
    elif not error.note and re.match(r" *\t", lines[number]):
        problem, fix = "a tab indents this line", "Indent with spaces, not tabs."
    elif error.context and error.context_mark and error.context_mark.line < number:
        problem += f" {error.context} that begins on line {error.context_mark.line + 1}"
    return BadInput(f"{name}, line {number + 1}: {problem}.", fix)


def _lines(node: yaml.Node, steps: Steps) -> Iterator[tuple[Steps, int]]:
    if isinstance(node, yaml.MappingNode):
        children = [(key.value, key, value) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(index, item, item) for index, item in enumerate(node.value)]
    else:
        return
    for step, start, child in children:
        yield (*steps, step), start.start_mark.line + 1
        yield from _lines(child, (*steps, step))


def _check_size(text: str) -> None:
    """Counts from parser events, before anything recurses or expands an alias."""
    anchors: dict[str | None, tuple[int, int]] = {}  # the values in each, and their depth
    opened: list[tuple[str | None, int]] = []
    deepest = [0]  # for the document, then each open collection
    total = 0
    for event in yaml.parse(text, _TextLoader):
        size, depth = 0, 0
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise _problem("an alias contains itself", event.start_mark)
            size, depth = anchors.get(event.anchor, (1, 0))
        elif isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) // 100  # long text explodes as well as long lists do
            anchors[event.anchor] = (size, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            deepest.append(0)
            size = 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), depth = opened.pop(), deepest.pop() + 1
            anchors[anchor] = (total - before, depth)
        total += size
        deepest[-1] = max(deepest[-1], depth)
        if len(opened) + depth > MAX_DEPTH:
            raise _problem(f"nested more than {MAX_DEPTH} levels deep", event.start_mark)
        if total > MAX_VALUES:
            raise _problem(f"more than {MAX_VALUES:,} values, aliases counted", event.start_mark)


def _check_nodes(node: yaml.Node) -> None:
    if node.tag not in _TextLoader.yaml_constructors:
        raise _problem("a value begins with a `!` tag", node.start_mark, "Put it in quotes.")
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_nodes(item)
    elif isinstance(node, yaml.MappingNode):
        seen: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                fix = "If this is a template, render it first. Otherwise put the text in quotes."
                raise _problem("a list or `{...}` stands where a key should", key.start_mark, fix)
            if key.value in seen:
                message = f"{key.value[:60]!r} is already set on line {seen[key.value]}"
                raise _problem(message, key.start_mark, "Keep one of the two.")
            if not key.tag.endswith(":merge"):
                seen[key.value] = key.start_mark.line + 1
                key.tag = "tag:yaml.org,2002:str"  # so that a pool may be called `null`
            _check_nodes(value)


def _problem(text: str, mark: Any, fix: str | None = None) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark, note=fix)
