"""The base of the plain data of plans and outputs. Readers ignore fields that they do not know."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore", defer_build=True)
