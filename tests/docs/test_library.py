"""docs/library.md names all of the public library, with its true signatures, and nothing else."""

import dataclasses
import enum
import importlib
import inspect
import re

import pydantic
import pytest

import runner
from infra.model.job import JobSettings
from tests.docs import manual

PAGE = manual.text_of("library.md")
CLASSES = {
    each.__name__: each
    for each in (getattr(runner, name) for name in runner.__all__)
    if inspect.isclass(each)
}
LIKE = {
    "AsyncCluster": "Cluster",
    "AsyncJobHandle": "JobHandle",
    "BadInput": "MusterError",
    "ClusterError": "MusterError",
}
"""Those that the page describes by another class."""


def described():
    """Class → its members as the page writes them, from a section or from a row."""
    found = {
        name.strip("`"): manual.spans(members) for name, members, _ in manual.rows(PAGE, "Class")
    }
    for name in re.findall(r"(?m)^## `(\w+)`$", PAGE):
        rows = manual.rows(manual.section("library.md", f"`{name}`"), "Call", "Name")
        found[name] = [member for row in rows for member in manual.spans(row[0])]
    return found


def members_of(cls):
    if issubclass(cls, enum.Enum):
        return set(cls.__members__)
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith(("runner.", "infra.")):
            names |= set(vars(base))
            if inspect.isfunction(init := vars(base).get("__init__")) and (
                not dataclasses.is_dataclass(base)
            ):
                names |= set(re.findall(r"self\.(\w+)(?::.*)? = ", inspect.getsource(init)))
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    if issubclass(cls, pydantic.BaseModel):
        names = (names | set(cls.model_fields)) - {"model_config"}
    if issubclass(cls, JobSettings):  # the keys have their own page, and `parse` reads any settings
        names -= {*JobSettings.model_fields, "parse"}
    return {name for name in names if not name.startswith("_")}


def signature(function):
    """As the page writes it: without `self` or annotations."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("'", '"')


def test_every_public_name_is_described_and_no_other_class():
    assert described().keys() == CLASSES.keys() - LIKE.keys()
    assert [name for name in runner.__all__ if not re.search(rf"`(runner\.)?{name}\b", PAGE)] == []


@pytest.mark.parametrize("name", CLASSES)
def test_a_classs_members_and_their_signatures(name):
    cls, members = CLASSES[name], described()[LIKE.get(name, name)]
    assert {member.partition("(")[0] for member in members} == members_of(cls)
    for member in members:
        attribute = member.partition("(")[0]
        value = getattr(cls, attribute, None)
        if "(" in member:
            assert member == attribute + signature(value)
        elif name not in LIKE:
            assert not inspect.isroutine(value), f"{member} is a call"


@pytest.mark.parametrize("name", ["LabelledOutput", "ResourceSpec"])
def test_a_constructors_signature(name):
    assert name + signature(CLASSES[name]) in manual.spans(PAGE)


@pytest.mark.slow
def test_the_functions_signatures():
    for call, _ in manual.rows(manual.section("library.md", "Functions"), "Call"):
        name = call.strip("`").partition("(")[0]
        module, _, attribute = name.rpartition(".")
        assert call == f"`{name}{signature(getattr(importlib.import_module(module), attribute))}`"
