"""An imported config, and the commented `Pulumi.<stack>.yaml` that holds it."""

import os
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from infra.model.errors import BadInput
from infra.model.files import read_text
from runner.formats.fields import printable
from runner.node.disk import write_bytes
from runner.pulumi_cli.project import PulumiProject, short_name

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
