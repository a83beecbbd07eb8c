"""The store and the vault of `local` stacks and `--hosts`: private folders."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from infra.model.paths import muster_home
from runner.domain.store import DiskFull, NotStored, Store, StoreError, read_versioned
from runner.node import disk
from runner.node.outputs.folder_store import FolderObjects

T = TypeVar("T")
P = ParamSpec("P")


def _explained(
    method: Callable[Concatenate[Any, P], T],
) -> Callable[Concatenate["FolderStore", P], T]:
    """Raises `StoreError` in place of `OSError`, as the store on S3 does."""

    def call(self: "FolderStore", /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return method(self, *args, **kwargs)
        except OSError as error:
            if disk.is_full(error):
                raise DiskFull(self.url) from None
            raise StoreError(
                f"Cannot use the store {self.url}: {error.strerror}.",
                "Check the folder's permissions and free space.",
            ) from None

    return call


class FolderStore(FolderObjects):
    """A store that is a folder on this machine."""

    get = _explained(FolderObjects.get)
    put = _explained(FolderObjects.put)
    delete = _explained(FolderObjects.delete)
    upload = _explained(FolderObjects.upload)

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.url = str(root)

    def prepare(self) -> str:
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StoreError(
                f"Cannot make the store {self.root}: {error.strerror}.",
                "Set MUSTER_HOME to a folder that you can write.",
            ) from None
        return ""

    @_explained
    def create(self, key: str, data: bytes) -> bool:
        path = self.path(key)
        draft = path.with_name(disk.ASIDE + os.urandom(8).hex())
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(data)
            os.link(draft, path)  # unlike a rename, it fails if the name is taken
        except FileExistsError:
            return False
        finally:
            disk.remove(draft)
        return True

    @_explained
    def folders(self, prefix: str) -> list[str]:
        with suppress(FileNotFoundError):
            return sorted(entry.name for entry in os.scandir(self.path(prefix)) if entry.is_dir())
        return []

    @_explained
    def ages(self, prefix: str) -> dict[str, float]:
        # The folder may be another machine's. Where it cannot be touched, things only look younger.
        with suppress(OSError):
            os.utime(self.root)
        found = {}
        with suppress(FileNotFoundError):
            now = self.root.stat().st_mtime
            for entry in os.scandir(self.path(prefix)):
                with suppress(FileNotFoundError):
                    if entry.is_file() and not entry.name.startswith(disk.ASIDE):
                        found[entry.name] = max(now - entry.stat().st_mtime, 0)
        return found

    def download(self, key: str, path: Path, size: int) -> None:
        try:
            super().download(key, path, size)
        except OSError:
            self._check_readable(key)
            raise  # the fault is the destination's

    @_explained
    def _check_readable(self, key: str) -> None:
        try:
            self.path(key).open("rb").close()
        except FileNotFoundError:
            raise NotStored(f"There is no {key} in the store {self.url}.") from None

    @_explained
    def copy(self, key: str, source: Store, source_key: str) -> None:
        with disk.aside(self.path(key)) as temporary:
            if isinstance(source, FolderStore):
                with suppress(OSError):
                    return os.link(source.path(source_key), temporary)  # objects never change
            source.download(source_key, temporary, 0)

    @_explained
    def delete_all(self, prefix: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.path(prefix))

    def neighbours(self) -> list[Store]:
        home = muster_home() / "store"
        roots = (jobs.parent for pattern in ("*/*/jobs", "*/jobs") for jobs in home.glob(pattern))
        return [FolderStore(root) for root in roots if root != self.root]


class FileVault:
    """A vault that keeps each job's secrets in a private file on this machine."""

    def __init__(self) -> None:
        self._folder = muster_home() / "secrets"

    def keep(self, job_id: str, secrets: dict[str, str]) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        disk.write_json(self._path(job_id), {"version": 1, "secrets": secrets})
        self._path(job_id).chmod(0o600)

    def read(self, job_id: str) -> dict[str, str]:
        if not (path := self._path(job_id)).exists():
            return {}
        return read_versioned(path.read_bytes(), str(path), lambda fields: dict(fields["secrets"]))

    def forget(self, job_id: str, cluster: str | None = None) -> None:
        disk.remove(self._path(job_id))

    def _path(self, job_id: str) -> Path:
        return self._folder / f"{job_id}.json"
