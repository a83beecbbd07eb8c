"""A cluster as one part of your own Pulumi program. See examples/embedded."""

from collections.abc import Mapping
from typing import Any

import pulumi

from muster.packages import claim

claim()

from infra import program
from infra.engine import refusals, stack_config
from infra.model.config import StackConfig
from muster.provider import LocalNodesProvider


class Cluster:
    """A Muster cluster inside a Pulumi program. A stack holds one.

    `config` has the `muster:` keys without their prefix, and is the stack's own by default. Its
    values are plain, never Pulumi outputs, because the cluster is planned and priced before
    anything is made.
    """

    def __init__(
        self,
        name: str,
        config: Mapping[str, Any] | StackConfig | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        if config is None:
            config = stack_config()
        elif not isinstance(config, StackConfig):
            with refusals():
                config = StackConfig.parse(config, f"The config of cluster '{name}'")
        self.output, self.private_key = program.build(name, config, opts, LocalNodesProvider)

    def export(self) -> None:
        """Adds the stack outputs by which the runner finds the cluster."""
        program.export(self.output, self.private_key)
