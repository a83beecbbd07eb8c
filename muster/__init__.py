"""Muster's public package, under a name that no package of the user's is likely to have.

    from muster import Cluster, Job     # all that `runner` exports
    muster.program                      # the Pulumi program
    muster.components                   # a cluster inside another Pulumi program

Using any of them makes `infra` and `runner` mean Muster's for the rest of the process.
"""

from importlib import import_module
from typing import Any

from muster.packages import claim


def __getattr__(name: str) -> Any:
    if not name.startswith("_"):
        claim()
        if name in (runner := import_module("runner")).__all__:
            return getattr(runner, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
