"""Converts another tool's cluster file to a commented `Pulumi.<stack>.yaml`.

It calls no AWS API, and runs nothing from the file.
"""

import os
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from infra.model.config import StackConfig
from infra.model.errors import BadInput
from infra.model.files import Document, parse_yaml, read_text
from runner.formats import clearml, ec2_cluster, ray
from runner.formats.draft import Draft
from runner.formats.fields import DocumentReader, Field, printable
from runner.formats.hostfile import parse_hostfile
from runner.node.disk import write_bytes
from runner.pulumi_cli.project import PulumiProject, check_name, short_name

_COMMENTS = {
    "pools": "`efa` and `placement` follow the file. With `auto`, Muster uses what a type offers.",
    "head": "The pool whose first node is chief. Its sizes count the head itself.",
    "zones": "In order of preference.",
    "access": "Nodes have no public address, so you need your own route into the VPC.",
    "network": "These exist already. `pulumi destroy` leaves them alone.",
    "queues": "Each queue's pools, most preferred first.",
    "job_defaults": "What every job gets, unless it says otherwise.",
}
# Without these, a stack that exists could not open its secrets, or would move to another account.
_SECRETS_SETTINGS = re.compile(
    r"^(?:encryptionsalt|secretsprovider|encryptedkey):.*(?:\n +\S.*)*", re.MULTILINE
)
_PROFILE = re.compile(r"^ +(aws:profile: .*)", re.MULTILINE)
_TOOLS = (
    ("Ray", ray.recognises, ray.convert),
    ("ClearML", clearml.recognises, clearml.convert),
    ("ec2-cluster", ec2_cluster.recognises, ec2_cluster.convert),
)
# Jinja's and Mustache's marks. Go's, as in `docker ps --format {{.ID}}`, belong to a command.
_TEMPLATE = re.compile(r"\{\{-?\s*(?!json |range |end\b|index |if )[A-Za-z_][^{}]*\}\}|\{%.*%\}")


@dataclass(frozen=True)
class Imported:
    """A stack's config, converted from another tool's file and not yet written."""

    tool: str
    source: str
    stack: str
    region: str | None
    config: dict[str, Any]
    """The `muster:` keys, without their prefix."""
    notes: list[str]
    """Every field that was not carried over as it stood, with the reason."""

    def text(self, replacing: str = "") -> str:
        """The stack's file. What Pulumi keeps in the one that it replaces is kept."""
        lines = _comment(f"Imported from {self.source} ({self.tool}). See docs/configuration.md.")
        lines += ["#", "# Notes:", *(line for note in self.notes for line in _comment(note, "- "))]
        lines += [*_SECRETS_SETTINGS.findall(replacing), "config:"]
        body = [*_PROFILE.findall(replacing)[:1]]
        body += [f"aws:region: {self.region}" if self.region else "# aws:region: us-west-2"]
        body += ["# Uncomment to have AWS end every machine after this long.", "# muster:ttl: 8h"]
        for key, value in self.config.items():
            body += _comment(_COMMENTS[key]) if key in _COMMENTS else []
            dumped = yaml.dump(
                {f"muster:{key}": value}, Dumper=_Dumper, sort_keys=False, width=2**30
            )
            body += dumped.rstrip("\n").split("\n")
        return "\n".join([*lines, *(f"  {line}" for line in body)]) + "\n"

    def write(self, project_dir: str | os.PathLike[str] | None = None, force: bool = False) -> Path:
        """Writes the file beside Pulumi.yaml, or in `project_dir` if that is in no project."""
        try:
            path = PulumiProject(project_dir).stack_file(self.stack)
        except BadInput:
            path = Path(project_dir or ".").absolute() / f"Pulumi.{short_name(self.stack)}.yaml"
        if not force and os.path.lexists(path):
            raise BadInput(
                f"{path} exists already.", "Choose another --stack, or replace it with --force."
            )
        text = self.text(read_text(path) if path.exists() else "")
        try:
            write_bytes(path, text.encode())
        except OSError as error:
            raise BadInput(f"Cannot write {path}: {error.strerror}.", "Check the folder.") from None
        return path


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Pulumi's YAML reads more as a number or a flag than PyYAML's does, such as `1e3` and `y`.
        risky = re.fullmatch(r"[-+.\d][\w.+-]*|[yYnN]", data) and not re.fullmatch(r"[\d.]+m", data)
        return self.represent_scalar(
            "tag:yaml.org,2002:str", data, '"' if risky or "\n" in data else None
        )


_Dumper.add_representer(str, _Dumper.represent_str)


def _comment(text: str, bullet: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text),
        98,
        initial_indent=f"# {bullet}",
        subsequent_indent="# " + " " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )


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
