"""The base of the plain data that planning reads and writes."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore", defer_build=True)
