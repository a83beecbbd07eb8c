"""What one run of CI has done so far. Each step is a process, and reads it from the last."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationError

from infra.model.errors import BadInput
from runner.domain.records import VERSION, Outcome, Stored


class PlannedPool(Stored):
    name: str
    nodes: int
    machine: str
    hourly_usd: float | None


class RunRecord(Stored):
    version: int = VERSION
    pools: list[PlannedPool] = Field(default_factory=list)
    hourly_usd: float | None = None
    warnings: list[str] = Field(default_factory=list)
    missing_label: str | None = None
    stack: Literal["untouched", "begun", "up", "kept", "destroyed"] = "untouched"
    store: str | None = None
    job_id: str | None = None
    outcome: Outcome | None = None
    cost_usd: float | None = None
    errors: dict[str, str] = Field(default_factory=dict)
    """By step."""

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()
        except ValidationError:
            raise BadInput(f"{path} is not the record of a run.", "Delete it.") from None

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        aside = path.with_suffix(".partial")
        aside.write_text(self.model_dump_json(indent=2), "utf-8")
        aside.replace(path)
