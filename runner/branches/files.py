"""A stack that exists in Pulumi's backend, on a checkout that has no file for it."""

import json
from collections.abc import Mapping
from typing import Any

import yaml

from infra.model.files import read_yaml
from runner.stack.engine import State
from runner.stack.pulumi_cli import Project, StackIsNotUp

_SECRETS_KEYS = ("encryptionsalt", "secretsprovider", "encryptedkey")


def read_state(project: Project, stack: str) -> State | None:
    try:
        return State(
            json.loads(project.run("stack", "export", stack=stack)).get("deployment") or {}
        )
    except StackIsNotUp:
        return None


def read_document(project: Project, stack: str) -> dict[str, Any]:
    file = project.stack_file(stack)
    document = read_yaml(file) if file.exists() else None
    return document if isinstance(document, dict) else {}


def write_document(project: Project, stack: str, document: Mapping[str, Any]) -> None:
    project.stack_file(stack).write_text(yaml.safe_dump(dict(document), sort_keys=False), "utf-8")


def secrets_settings(deployment: Mapping[str, Any]) -> dict[str, str]:
    """What a stack's file must say for Pulumi to use the key that its state is encrypted with."""
    provider = deployment.get("secrets_providers") or {}
    state = provider.get("state") or {}
    if provider.get("type") == "cloud":
        return {"secretsprovider": state["url"], "encryptedkey": state["encryptedkey"]}
    return {"encryptionsalt": state["salt"]} if provider.get("type") == "passphrase" else {}


def restore_secrets_settings(project: Project, stack: str, state: State | None) -> None:
    """Without them Pulumi would ask for a passphrase, even of a stack that uses KMS."""
    document = read_document(project, stack)
    wanted = secrets_settings(state.deployment) if state else {}
    if wanted and wanted != {key: document[key] for key in _SECRETS_KEYS if key in document}:
        rest = {key: value for key, value in document.items() if key not in _SECRETS_KEYS}
        write_document(project, stack, wanted | rest)
