"""What Terraform's core and Pulumi's own bridge decide around a provider's plan."""

import json
import re

from .values import UNKNOWN

TIMEOUTS_KEY = "e2bfb730-ecaa-11e6-8f88-34363bc7c4c0"


def proposed(kind, prior, config):
    """The configuration, with prior values wherever it leaves a computed attribute unset."""
    if config is None or config is UNKNOWN or not prior:
        return config
    if kind.kind == "list":
        padded = prior + [None] * len(config)
        return [proposed(kind.element, old, new) for old, new in zip(padded, config, strict=False)]
    if kind.kind == "set":
        return [_proposed_member(kind.element, prior, new) for new in config]
    if kind.kind != "object":
        return config
    result = dict(config)
    for name, field in kind.fields.items():
        if field.block:
            result[name] = proposed(field.type, prior[name], config[name])
        elif field.computed and config[name] is None:
            result[name] = prior[name]
    return result


def _proposed_member(kind, candidates, config):
    return next((old for old in candidates if proposed(kind, old, config) == old), config)


def canonical(kind, value):
    """A form in which set order does not count, and null equals empty."""
    if value is UNKNOWN:
        return value
    if value is None or value in ("", [], {}):
        return None
    if kind.kind == "object":
        return [canonical(field.type, value[name]) for name, field in kind.fields.items()]
    if kind.kind in ("list", "set"):
        items = [canonical(kind.element, item) for item in value]
        return sorted(items, key=repr) if kind.kind == "set" else items
    return value


def changed(kind, prior, planned):
    """The top-level attributes that differ."""
    return [
        name
        for name, field in kind.fields.items()
        if canonical(field.type, prior[name]) != canonical(field.type, planned[name])
    ]


def value_at(kind, value, steps):
    """The canonical value at one of Terraform's attribute paths."""
    for step in steps:
        if value is UNKNOWN or not value or kind.kind == "set":
            break
        if kind.kind == "object":
            kind, value = kind.fields[step.attribute].type, value[step.attribute]
        elif kind.kind == "map":
            kind, value = kind.element, value.get(step.key)
        else:
            kind, value = kind.element, value[step.index] if step.index < len(value) else None
    return canonical(kind, value)


def ignoring(paths, inputs, state):
    """The inputs, holding the state's value at each `ignore_changes` path."""
    for path in paths:
        steps = re.findall(r'\["(.*?)"\]|([^.\[\]]+)', path)
        inputs = _keep([quoted or plain for quoted, plain in steps], inputs, state)
    return inputs


def _keep(steps, new, old):
    if not steps:
        return old
    step, rest = steps[0], steps[1:]
    if isinstance(new, list) and isinstance(old, list):
        return [
            _keep(rest, item, old[index])
            if step in ("*", str(index)) and index < len(old)
            else item
            for index, item in enumerate(new)
        ]
    if isinstance(old, dict) and isinstance(new, dict | None):
        new = new or {}
        keys = {*new, *old} if step == "*" else {step}
        return new | {key: _keep(rest, new.get(key), old.get(key)) for key in keys}
    return new


def refreshed_inputs(inputs, before, after):
    """The inputs, following whatever a refresh found changed."""
    if before == after or after is None:
        return inputs
    if all(isinstance(value, dict) for value in (inputs, before, after)):
        return {k: refreshed_inputs(v, before.get(k), after.get(k)) for k, v in inputs.items()}
    if isinstance(after, list) and any(isinstance(item, dict) for item in after):
        return inputs
    return after


def with_timeout(private, operation, seconds):
    """Providers built on Terraform's SDK keep timeouts in a resource's private data."""
    data = json.loads(private or b"null") or {}
    if not seconds or TIMEOUTS_KEY not in data:
        return private
    data[TIMEOUTS_KEY][operation] = int(seconds * 1e9)
    return json.dumps(data).encode()
