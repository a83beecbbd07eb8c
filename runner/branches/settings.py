"""What a workflow tells the steps, all of it through the environment."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from infra.model.errors import BadInput
from runner.branches.templates import Recipe

_SWITCH = {"": False, "false": False, "true": True}


@dataclass(frozen=True)
class CiSettings:
    branch: str
    recipe: Recipe
    folder: Path
    """For the run's record and logs, which become the artifact."""
    job_file: str = "job.yaml"
    keep: bool = False
    missing_label: str | None = None
    """The label that a paid run needs, if the pull request lacks it."""
    title: str = ""
    summary_file: Path | None = None

    @classmethod
    def from_env(cls, env: Mapping[str, str]) -> Self:
        """GitHub gives a variable that is not set as an empty one."""
        for name in ("MUSTER_BRANCH", "MUSTER_TEMPLATE", "RUNNER_TEMP"):
            if not env.get(name):
                raise BadInput(
                    f"{name} is not set.", "`ci` is for the workflows that `init --github` writes."
                )
        if (keep := _SWITCH.get(env.get("MUSTER_KEEP", "").lower())) is None:
            raise BadInput(f"MUSTER_KEEP is {env['MUSTER_KEEP']!r}.", "Set it to true or false.")
        label, summary = env.get("MUSTER_LABEL"), env.get("GITHUB_STEP_SUMMARY")
        return cls(
            branch=env["MUSTER_BRANCH"],
            recipe=Recipe(
                env["MUSTER_TEMPLATE"],
                branch=env["MUSTER_BRANCH"],
                ttl=env.get("MUSTER_TTL") or None,
                network=env.get("MUSTER_NETWORK") or None,
                secrets_provider=env.get("MUSTER_SECRETS_PROVIDER") or None,
            ),
            folder=Path(env["RUNNER_TEMP"], "muster-run"),
            job_file=env.get("MUSTER_JOB") or "job.yaml",
            keep=keep,
            missing_label=label if label and label.casefold() not in _labels(env) else None,
            title=env.get("MUSTER_PR_TITLE", ""),
            summary_file=Path(summary) if summary else None,
        )


def _labels(env: Mapping[str, str]) -> list[str]:
    try:
        return [label.casefold() for label in json.loads(env.get("MUSTER_PR_LABELS") or "[]") or []]
    except (ValueError, TypeError, AttributeError):
        raise BadInput("MUSTER_PR_LABELS is not a JSON list of names.") from None
