"""What the runner asks of a store. Calls block, and raise `StoreError` when the store fails."""

import builtins
from typing import Protocol

from infra.model.errors import ClusterError
from runner.node.outputs.folder_store import ObjectStore


class StoreError(ClusterError):
    pass


class StoreOutage(StoreError):
    """It did not answer, which may pass."""


class Damaged(StoreError):
    pass


class Store(ObjectStore, Protocol):
    url: str

    def prepare(self) -> str:
        """Makes the store if it is ours to make. Returns its AWS region, if it has one."""

    def create(self, key: str, data: bytes) -> bool:
        """The conditional put: of all who try one key, exactly one gets True."""

    def folders(self, prefix: str) -> builtins.list[str]:
        """The names one level below `prefix`."""

    def copy(self, key: str, source: "Store", source_key: str) -> None: ...

    def delete_all(self, prefix: str) -> None: ...

    def neighbours(self) -> "builtins.list[Store]":
        """The stores of the project's other stacks."""


class Vault(Protocol):
    """Holds a job's secrets for as long as the job may still start or restart."""

    def keep(self, job_id: str, secrets: dict[str, str]) -> None: ...
    def read(self, job_id: str) -> dict[str, str]: ...
    def forget(self, job_id: str, cluster: str | None = None) -> None:
        """`cluster` is the creation id of the stack that ran it, if that is not this one."""
