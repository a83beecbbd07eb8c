"""Hostfiles in each tool's dialect. Every node appears once, in the order given."""

import json
from collections.abc import Callable, Sequence

from infra.model.errors import BadInput, suggest
from runner.domain.node import Node


def _lines(template: str) -> Callable[[Sequence[Node]], str]:
    return lambda nodes: "".join(template.format(n.hostname, n.slots) + "\n" for n in nodes)


def _mpich(nodes: Sequence[Node]) -> str:
    hosts = (f"[{node.hostname}]" if ":" in node.hostname else node.hostname for node in nodes)
    return "".join(f"{host}:{node.slots}\n" for host, node in zip(hosts, nodes, strict=True))


def _json(nodes: Sequence[Node]) -> str:
    fields = ("name", "pool", "address", "slots")
    listed = [{field: getattr(node, field) for field in fields} for node in nodes]
    return json.dumps(listed, indent=2) + "\n"


FORMATS = {
    "openmpi": _lines("{} slots={}"),
    "mpich": _mpich,
    "deepspeed": _lines("{} slots={}"),
    "plain": _lines("{}"),
    "json": _json,
}


def renderer(format: str) -> Callable[[Sequence[Node]], str]:
    if (found := FORMATS.get(format.lower())) is None:
        raise BadInput(f"There is no hostfile format '{format}'.", suggest(format, FORMATS))
    return found
