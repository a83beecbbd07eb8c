"""The mark that identifies a branch's stack. This module does not import Pulumi.

`up --branch` puts it in the config, and the program puts it in the state, where a `reap` on
another machine can find it.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from infra.model.errors import BadInput

VERSION = 1
CONFIG_KEY = "muster-origin:branch"
RESOURCE_TYPE = "muster:index:Branch"


@dataclass(frozen=True)
class Mark:
    """A branch stack's branch, creation time and time to live."""

    branch: str
    created: float
    ttl: float
    version: int = VERSION

    @property
    def text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            data = json.loads(text)
            if data["version"] > VERSION:
                raise BadInput("This branch stack was made by a newer Muster.", "Upgrade Muster.")
            return cls(str(data["branch"]), float(data["created"]), float(data["ttl"]))
        except (ValueError, KeyError, TypeError):
            raise BadInput(
                f"{CONFIG_KEY} is not as Muster wrote it.", "Run `up --branch` again."
            ) from None


def in_config(values: Mapping[str, Any]) -> Mark | None:
    return Mark.parse(values[CONFIG_KEY]) if CONFIG_KEY in values else None


def in_state(resources: Iterable[Mapping[str, Any]]) -> Mark | None:
    texts = ((r.get("outputs") or {}).get("mark") for r in resources if r["type"] == RESOURCE_TYPE)
    return next((Mark.parse(text) for text in texts if text), None)
