"""Reads the value of `--hosts`: a resource spec, a hostfile, or a list written in place."""

import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from infra.model.errors import BadInput
from infra.model.files import parse_yaml, read_text
from runner.formats.host import Host
from runner.formats.hostfile import parse_hostfile

_RESOURCE_SPEC = re.compile(
    r"""^[ \t]*(?:\{|["']?nodes["']?[ \t]*:(?![ \t]*\d))""", re.IGNORECASE | re.MULTILINE
)
# A lone name is not among these: it is more often a mistyped file than a host.
_INLINE = re.compile(r"[\[,@:=]|^localhost$|^[\d.]+$")


def read_hosts(source: str | os.PathLike[str], note: Callable[[str], None]) -> list[Host]:
    """The chief first. A file of that name wins over reading `source` as a list."""
    name = os.fspath(source)
    if os.path.lexists(name) or "/" in name:
        text = read_text(Path(name))
        if _RESOURCE_SPEC.search(text):
            from runner.formats.autodist import parse_resource_spec

            hosts = parse_resource_spec(parse_yaml(text, name), note)
        else:
            hosts = parse_hostfile(text, name, note)
    elif _INLINE.search(name):
        hosts = parse_hostfile(name, "--hosts", note)
    else:
        raise BadInput(
            f"There is no file {name}.",
            f"Check the path. For one host of that name, add a comma: --hosts {name},",
        )
    addresses = Counter(host.identity[0] for host in hosts)
    hosts = [replace(host, shares_address=addresses[host.identity[0]] > 1) for host in hosts]
    for taken, count in Counter(host.name.lower() for host in hosts).items():
        if count > 1:
            raise BadInput(
                f"{name}: two hosts would both be called {taken}.",
                "Give one of them another name in your SSH config.",
            )
    return hosts
