"""Telling the user what was not sent: at launch, and when a job fails for want of it. Pure."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping

from runner.remote.belonging import CREDENTIAL
from runner.remote.workdir import JobFiles
from runner.text import join_names

MOST_RECORDED = 200
_LINK = "it is a link that leads out of the working directory"
_MISSING = re.compile(
    r"no such file|not ?found|(does ?n[o']t|not) exist|no file named"
    r"|(can ?not|can't|could ?n[o']t|unable to|failed to|error) (open|find|load|read|access|stat)"
    r"|not a (valid )?(file|dir|local)|incorrect path|repo id must|MissingConfig",
    re.I,
)
_MODULE = re.compile(r"No module named '?([\w.]+)|cannot import name '(\w+)' from '([\w.]+)'")
_QUOTED = re.compile(r"'([^']+)'|\"([^\"]+)\"|[`\u2018]([^`'\u2019]+)[`'\u2019]")
_WORD = re.compile(r"[^\s'\"`:,;=()<>\[\]]+")
_WORKDIR = re.compile(r"^/.*?/runs/[^/]+/work/")


def notes(files: JobFiles) -> list[str]:
    lines = []
    if kept := [name for name, why in files.left_out.items() if why == CREDENTIAL]:
        lines.append(
            f"Credentials stay here: {join_names(kept)}. "
            f"To send one, add a line such as `!{kept[0]}` to .musterignore."
        )
    if links := [f"{name} -> {target}" for name, target in files.outward_links.items()]:
        lines.append(
            f"Links lead out of the working directory, to what is not sent: {join_names(links)}. "
            "If the nodes lack it, name it in `files`."
        )
    return lines


def for_record(files: JobFiles) -> dict[str, str]:
    """A bounded part of what was left out. Reasons take turns, so none crowds another out."""
    reasons = files.left_out | dict.fromkeys(files.outward_links, _LINK)
    taken: Counter[str] = Counter()
    turns = {}
    for name in sorted(reasons, key=lambda name: name.rstrip("/").count("/")):
        if not name.endswith("__pycache__/"):
            taken[reasons[name]] += 1
            turns[name] = taken[reasons[name]]
    chosen = sorted(turns, key=turns.__getitem__)[:MOST_RECORDED]
    return {_as_text(name): _as_text(reasons[name]) for name in chosen}


def explain(excerpt: str, left_out: Mapping[str, str]) -> str | None:
    """The sentence for a failure whose output misses something that was not sent, if it does."""
    for line in reversed(excerpt.splitlines()):
        for path in _missed_paths(line):
            for name, why in left_out.items():
                if path == name.rstrip("/"):
                    return _sentence(f"{name} was not sent, because {why}", name, why)
                if path.startswith(f"{name.rstrip('/')}/"):
                    said = f"{path} was not sent: {name} was left out, because {why}"
                    return _sentence(said, path, why)
        for module, name in ((m, name) for m in _missed_modules(line) for name in left_out):
            # A script's own folder is on the path, so the module may begin at any level.
            if re.search(rf"(^|/){module}(/|/__init__\.py|\.py|(\.[\w-]+)?\.so)$", name):
                why = left_out[name]
                return _sentence(f"{name} was not sent, because {why}", name, why)
    return None


def _missed_paths(line: str) -> Iterator[str]:
    """The paths in a line that reports a missing file, from the working directory."""
    # An indented line is a traceback's source, which may mention a file that nobody missed.
    if not _MISSING.search(line) or _MODULE.search(line) or line.startswith("  "):
        return
    quoted = ["".join(groups) for groups in _QUOTED.findall(line)]
    fields = [field.strip() for field in line.split(": ") if not _MISSING.search(field)]
    # A bare word such as `data` is as likely to be part of the sentence.
    words = [word.rstrip(".!") for word in _WORD.findall(_QUOTED.sub(" ", line))]
    for text in (*quoted, *fields, *(word for word in words if "/" in word or "." in word)):
        if text:
            yield posixpath.normpath(_WORKDIR.sub("", text))


def _missed_modules(line: str) -> Iterator[str]:
    for whole, name, package in _MODULE.findall(line):
        yield (whole or f"{package}.{name}").replace(".", "/")


def _sentence(said: str, path: str, why: str) -> str:
    if why == _LINK:
        return f"{said}. Name it in `files` to send it."
    if why == CREDENTIAL or (why.startswith("it matches") and ".musterignore" not in why):
        return f"{said}. To send it, add `!{path}` to .musterignore."
    return f"{said}."


def _as_text(name: str) -> str:
    """A name that JSON can hold, even if it is not UTF-8."""
    return name.encode(errors="replace").decode()
