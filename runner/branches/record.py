"""What one run of CI has done so far. Each step is a process, and reads it from the last."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from infra.model.record import Record
from runner.domain.outcome import Outcome
from runner.domain.store import read_versioned
from runner.node.disk import write_bytes


class PlannedPool(Record):
    name: str
    nodes: int
    machine: str
    hourly_usd: float | None


class RunRecord(Record):
    version: int = 1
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
        if not path.exists():
            return cls()
        return read_versioned(path.read_bytes(), str(path), cls.model_validate)

    def write(self, path: Path) -> None:
        write_bytes(path, self.model_dump_json(indent=2).encode())
