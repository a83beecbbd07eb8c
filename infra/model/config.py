"""A stack's `muster:` config."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from infra.model.job import JobSettings, Limit, Positive
from infra.model.schema import AnyCase, Count, OneOrMany, Settings, Text

PoolName = Annotated[Text, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,31}$")]
Size = Annotated[Count, Field(ge=0, le=10_000)]


class PoolConfig(Settings):
    instance_type: Annotated[list[Annotated[str, AnyCase]], OneOrMany] = Field(default_factory=list)
    nodes: Size = 1
    min_nodes: Size = 0
    max_nodes: Size | None = None
    slots: Positive | None = None
    idle_timeout: Limit | None = None

    @property
    def maximum(self) -> int:
        return self.nodes if self.max_nodes is None else self.max_nodes

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        if self.maximum == 0:
            raise ValueError("the pool may have no node at all; set max_nodes to 1 or more")
        return self


class StackConfig(Settings):
    backend: Annotated[Literal["aws", "local"], AnyCase] = "aws"
    pools: Annotated[dict[PoolName, PoolConfig], Field(min_length=1)]
    head: Text | None = None
    queues: dict[Text, Annotated[list[Text], OneOrMany]] = Field(default_factory=dict)
    job_defaults: JobSettings = Field(default_factory=JobSettings)
