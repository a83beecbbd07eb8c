"""Reading text and YAML as people really save it, within stated limits."""

import codecs
from pathlib import Path
from typing import Any

import yaml

from infra.model.errors import BadInput

MAX_BYTES = 1 << 20
MAX_DEPTH = 40
MAX_VALUES = 100_000

# UTF-32's marks begin with UTF-16's, so they are tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    """The file's text with plain newlines, whatever its byte-order mark and line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    if len(data) > MAX_BYTES:
        raise BadInput(
            f"{path} is larger than the limit of 1 MiB.", "Check that it is the right file."
        )
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: not UTF-8 text.", "Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as typed, so `3.10`, `010` and `no` survive. Models convert them."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [rule for rule in rules if rule[0].endswith((":null", ":merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_yaml(path: Path) -> Any:
    """The document, with every scalar but null as a string."""
    text = read_text(path)
    try:
        _check_size(text)
        loader = _TextLoader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_keys(root)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        tabs = "\\t" in str(error.problem)
        fix = "Indent with spaces, not tabs." if tabs else "Correct the YAML there."
        raise BadInput(f"{path}, line {line}: {error.problem}.", fix) from None
    except (yaml.YAMLError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise BadInput(f"{path} is not YAML: {reason}.", "Save it as plain text.") from None


def _check_size(text: str) -> None:
    """Counts from parser events, before anything recurses or expands an alias."""
    sizes: dict[str, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    total = 0
    for event in yaml.parse(text, _TextLoader):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_collections):
                raise _problem("an alias contains itself", event.start_mark)
            total += sizes.get(event.anchor or "", 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            sizes[anchor or ""] = total - before
        else:
            total += 1
        if len(open_collections) > MAX_DEPTH:
            raise _problem(f"nested more than {MAX_DEPTH} levels deep", event.start_mark)
        if total > MAX_VALUES:
            raise _problem(f"more than {MAX_VALUES:,} values, aliases counted", event.start_mark)


def _check_keys(root: yaml.Node) -> None:
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            seen: dict[str, int] = {}
            for key, value in node.value:
                if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                    if key.value in seen:
                        message = f"'{key.value}' is already set on line {seen[key.value]}"
                        raise _problem(message, key.start_mark)
                    seen[key.value] = key.start_mark.line + 1
                pending.append(value)


def _problem(text: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)
