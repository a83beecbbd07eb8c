"""Reads a stack's config from Pulumi's engine, and reports errors to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pulumi
from pulumi.runtime import config as runtime

from infra.model.config import StackConfig, from_pulumi
from infra.model.errors import MusterError


@contextmanager
def refusals() -> Iterator[None]:
    """Pulumi prints a `RunError` as its message alone, and anything else with a traceback."""
    try:
        yield
    except MusterError as error:
        raise pulumi.RunError(str(error)) from None


def pulumi_config() -> dict[str, Any]:
    """Every key, which `pulumi.Config` cannot list. A misspelt one must not pass unseen."""
    return runtime.get_config_env() | runtime.CONFIG.get()


def stack_config() -> StackConfig:
    values = pulumi_config()
    secret = [*runtime.get_config_secret_keys_env(), *filter(runtime.is_config_secret, values)]
    with refusals():
        return from_pulumi(values, secret, f"Pulumi.{pulumi.get_stack()}.yaml")
