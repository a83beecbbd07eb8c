"""A small evaluator of IAM identity policies. What it does not understand is an error."""

import json
import re
from typing import NamedTuple


class Need(NamedTuple):
    """One permission that a call needs."""

    action: str
    resource: str = "*"
    context: dict | None = None


def listed(value):
    return value if isinstance(value, list) else [value]


def like(value, pattern):
    expression = re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".")
    return re.fullmatch(expression, value, re.DOTALL) is not None


COMPARISONS = {
    "StringEquals": str.__eq__,
    "StringEqualsIgnoreCase": lambda value, wanted: value.lower() == wanted.lower(),
    "Bool": lambda value, wanted: value.lower() == wanted.lower(),
    "StringLike": like,
    "ArnLike": like,
    "ArnEquals": like,
}


def allows(documents, need):
    """Whether some statement allows `need`, and none denies it. Documents are dicts or JSON."""
    parsed = [json.loads(each) if isinstance(each, str) else each for each in listed(documents)]
    statements = [each for document in parsed for each in listed(document["Statement"])]
    return {each["Effect"] for each in statements if _applies(each, need)} == {"Allow"}


def denied(documents, calls):
    """The permissions that recorded calls needed, and that the policies do not give."""
    return [need for call in calls for need in call.needs if not allows(documents, need)]


def _applies(statement, need):
    context = {key.lower(): value for key, value in (need.context or {}).items()}

    def filled(text):
        return re.sub(r"\$\{(.*?)\}", lambda match: context.get(match[1].lower(), "\0"), text)

    def covers(element, matches):
        if element in statement:
            return any(map(matches, listed(statement[element])))
        return not any(map(matches, listed(statement[f"Not{element}"])))

    return (
        covers("Action", lambda pattern: like(need.action.lower(), pattern.lower()))
        and covers("Resource", lambda pattern: like(need.resource, filled(pattern)))
        and all(
            _holds(operator, context.get(key.lower()), [filled(str(w)) for w in listed(wanted)])
            for operator, tests in statement.get("Condition", {}).items()
            for key, wanted in tests.items()
        )
    )


def _holds(operator, actual, wanted):
    if operator == "Null":
        return (actual is None) == (wanted[0].lower() == "true")
    quantifier, _, name = operator.rpartition(":")
    negated = "Not" in name
    compare = COMPARISONS[name.removesuffix("IfExists").replace("Not", "")]
    if actual is None:
        return (
            quantifier == "ForAllValues"
            or name.endswith("IfExists")
            or (negated and not quantifier)
        )
    results = [any(compare(value, each) for each in wanted) != negated for value in listed(actual)]
    return all(results) if quantifier == "ForAllValues" else any(results)
