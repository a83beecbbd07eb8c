"""A stack that exists in Pulumi's backend, on a checkout that has no file for it."""

from collections.abc import Mapping
from typing import Any

from runner.pulumi_cli.config import SECRETS_KEYS, read_document, write_document
from runner.pulumi_cli.operations import StackState
from runner.pulumi_cli.project import PulumiProject


def secrets_settings(deployment: Mapping[str, Any]) -> dict[str, str]:
    """What a stack's file must say for Pulumi to use the key that its state is encrypted with."""
    provider = deployment.get("secrets_providers") or {}
    state = provider.get("state") or {}
    if provider.get("type") == "cloud":
        return {"secretsprovider": state["url"], "encryptedkey": state["encryptedkey"]}
    return {"encryptionsalt": state["salt"]} if provider.get("type") == "passphrase" else {}


def restore_secrets_settings(project: PulumiProject, stack: str, state: StackState | None) -> None:
    """Without them Pulumi would ask for a passphrase, even of a stack that uses KMS."""
    document = read_document(project, stack)
    wanted = secrets_settings(state.deployment) if state else {}
    if wanted and wanted != {key: document[key] for key in SECRETS_KEYS if key in document}:
        rest = {key: value for key, value in document.items() if key not in SECRETS_KEYS}
        write_document(project, stack, wanted | rest)
