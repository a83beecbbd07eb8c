"""Converts another tool's cluster file to a stack's config, without AWS or running anything."""

import os
import re
from pathlib import Path

from infra.model.config import StackConfig
from infra.model.errors import BadInput
from infra.model.files import Document, parse_yaml, read_text
from runner.formats import clearml, ec2_cluster, ray
from runner.formats.draft import Draft
from runner.formats.fields import DocumentReader, Field
from runner.formats.hostfile import parse_hostfile
from runner.project.stack_file import Imported
from runner.pulumi_cli.project import check_name

_TOOLS = (
    ("Ray", ray.recognises, ray.convert),
    ("ClearML", clearml.recognises, clearml.convert),
    ("ec2-cluster", ec2_cluster.recognises, ec2_cluster.convert),
)
# Jinja's and Mustache's marks. Go's, as in `docker ps --format {{.ID}}`, belong to a command.
_TEMPLATE = re.compile(r"\{\{-?\s*(?!json |range |end\b|index |if )[A-Za-z_][^{}]*\}\}|\{%.*%\}")


def import_file(path: str | os.PathLike[str], *, stack: str | None = None) -> Imported:
    """Converts a file, whose format it recognises by content. Only `Imported.write` writes."""
    file = Path(path)
    reading = DocumentReader(_document(file))
    for tool, recognises, convert in _TOOLS:
        if recognises(reading.root):
            _refuse_templates(reading.root)
            draft = Draft(reading)
            convert(draft)
            config = draft.finish()
            StackConfig.parse(config, f"{file} gives a config that cannot work")
            reading.note(f"{tool} sets no deadline: set `ttl`, or machines run until destroyed")
            own_name = re.sub(r"[^\w.-]+", "-", draft.name or file.stem, flags=re.ASCII)
            own_name = own_name.strip("-.")[:100] or "imported"
            if draft.name and stack not in (None, own_name):
                reading.note(f"The cluster's name in the file gives way to the stack's, {stack}")
            name = own_name if stack is None else check_name(stack)
            notes = reading.notes("Muster has no such setting")
            return Imported(tool, file.name, name, draft.region, config, notes)
    raise _needs_no_import(file) if reading.root["nodes"].children() else _unknown(file)


def _document(file: Path) -> Document:
    text = read_text(file)
    try:
        document = parse_yaml(text, str(file))
    except BadInput as error:
        raise _why_not_yaml(file, text) or error from None
    if not isinstance(document.data, dict):
        raise _why_not_yaml(file, text) or _unknown(file)
    return document


def _why_not_yaml(file: Path, text: str) -> BadInput | None:
    for number, line in enumerate(text.split("\n"), 1):
        if _TEMPLATE.search(line.partition("#")[0][:2000]):
            return BadInput(
                f"{file}, line {number}: this is an unrendered template.",
                "Render it, and import the result.",
            )
    try:
        parse_hostfile(text, str(file), lambda _: None)
    except BadInput:
        return None
    return _needs_no_import(file)


def _refuse_templates(field: Field) -> None:
    if isinstance(field.value, str) and _TEMPLATE.search(field.value[:20_000]):
        raise field.unrendered()
    for child in field.children():
        _refuse_templates(child)


def _needs_no_import(file: Path) -> BadInput:
    return BadInput(
        f"{file} lists machines that you already have, so there is no stack to make.",
        f"Use it as it is: `launch --hosts {file}`.",
    )


def _unknown(file: Path) -> BadInput:
    return BadInput(
        f"{file} is not a Ray, ec2-cluster or ClearML autoscaler file.",
        "These have `provider`, `cluster_id` or `configurations` at the top level.",
    )
