"""Terraform's schemas as one tree of types, with Pulumi's name for every property."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property

NESTING = {1: "single", 2: "list", 3: "set", 4: "map", 5: "single"}
IRREGULAR_PLURALS = {"gpus": "gpuses"}


@dataclass
class Type:
    kind: str  # string, number, bool, dynamic, list, set, map or object
    element: "Type | None" = None
    fields: "dict[str, Field]" = field(default_factory=dict)

    @cached_property
    def pulumi_names(self):
        """Terraform's name → Pulumi's."""
        return {name: pulumi_name(name, self.fields) for name in self.fields}


@dataclass
class Field:
    type: Type
    block: bool = False
    at_most_one: bool = False  # a list to Terraform, a single object to Pulumi
    settable: bool = True
    computed: bool = False
    sensitive: bool = False


def plural(name):
    if name.endswith("s") and not name.endswith("address"):
        return IRREGULAR_PLURALS.get(name, name)
    if re.search(r"[^aeiou]y$", name):
        return name[:-1] + "ies"
    return name + ("es" if name.endswith(("s", "x", "ch", "sh")) else "s")


def pulumi_name(name, siblings):
    this = siblings[name]
    if this.type.kind in ("list", "set") and not this.at_most_one and plural(name) not in siblings:
        name = plural(name)
    return re.sub(r"_(.)", lambda match: match[1].upper(), name)


def attribute_type(spec):
    if isinstance(spec, str):
        return Type(spec)
    kind, inner = spec[:2]
    if kind == "object":
        return Type(kind, fields={name: Field(attribute_type(s)) for name, s in inner.items()})
    return Type(kind, attribute_type(inner))


def block_type(block):
    fields = {
        attribute.name: Field(
            attribute_type(json.loads(attribute.type)),
            settable=attribute.required or attribute.optional,
            computed=attribute.computed,
            sensitive=attribute.sensitive,
        )
        for attribute in block.attributes
    }
    for nested in block.blocks:
        inner, nesting = block_type(nested.block), NESTING[nested.nesting]
        if nesting == "single":
            fields[nested.name] = Field(inner, block=True)
        else:
            only_one = nested.max_items == 1
            fields[nested.name] = Field(Type(nesting, inner), block=True, at_most_one=only_one)
    return Type("object", fields=fields)


class Catalogue:
    """Finds the Terraform name and type behind a token such as `aws:ec2/vpc:Vpc`."""

    def __init__(self, schemas):
        self.provider = block_type(schemas.provider.block)
        self._resources = {entry.name: entry.schema for entry in schemas.resources}
        self._data_sources = {entry.name: entry.schema for entry in schemas.data_sources}
        self._found = {}

    def find(self, token):
        if token not in self._found:
            self._found[token] = self._look_up(token)
        return self._found[token]

    def _look_up(self, token):
        _, path, member = token.split(":")
        table = self._data_sources if member.startswith("get") else self._resources
        words = re.sub(r"(?<!^)(?=[A-Z])", "_", member.removeprefix("get")).lower()
        words = words.replace("open_id", "openid")
        for name in (f"aws_{path.partition('/')[0]}_{words}", f"aws_{words}"):
            if name in table:
                return name, block_type(table[name].block)
        raise LookupError(f"the Terraform provider has nothing that matches {token}")
