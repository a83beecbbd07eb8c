"""The base class of the plain data in plans and outputs."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """An immutable model whose readers ignore fields that they do not know."""

    model_config = ConfigDict(frozen=True, extra="ignore", defer_build=True)
