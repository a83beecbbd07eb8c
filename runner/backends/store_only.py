"""A store with no machines behind it: a stack that was destroyed, or `--store` alone."""

import shlex
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from infra.model.errors import BadInput, MusterError
from infra.model.files import read_yaml
from infra.model.paths import aws_store, local_store
from runner.domain.backend import UNKNOWN, Login, Source
from runner.domain.node import Node
from runner.domain.store import Store, Vault
from runner.node.protocol import Cause
from runner.pulumi_cli.project import Project, short_name
from runner.store.folder import FileVault, Folder

if TYPE_CHECKING:
    from runner.backends.aws.calls import Account


class ArchiveSource(Source):
    def __init__(
        self, places: tuple[Store, Vault], flags: str, why: MusterError, identity: str
    ) -> None:
        self.store, self.vault = places
        self.identity = identity
        self.name = self.store.url
        self.flags = flags
        self.pools = {}
        self._why = why

    @classmethod
    def of_store(cls, url: str) -> "ArchiveSource":
        why = BadInput("A store alone has no nodes.", "Give --stack NAME or --hosts FILE.")
        return cls(_places_at(url), f"--store {shlex.quote(url)}", why, UNKNOWN)

    @classmethod
    def of_stack(cls, project: Project, stack: str, why: MusterError) -> "ArchiveSource":
        """Finds the store as `pulumi up` did, from the stack's name and its config file."""
        name, file = short_name(stack), project.stack_file(stack)
        config = ((read_yaml(file) or {}).get("config") if file.exists() else None) or {}
        places: tuple[Store, Vault] = (Folder(Path(local_store(project.name, name))), FileVault())
        if config and str(config.get("muster:backend")).lower() != "local":
            from runner.backends.aws.calls import Account

            account = Account(config.get("aws:region"), config.get("aws:profile"))
            url = aws_store(
                config.get("muster:store"), account.id, account.region, project.name, name
            )
            places = _places_on(account, url)
        elif not config and not places[0].folders("jobs/"):
            raise why
        return cls(places, f"--stack {stack}", why, "destroyed")

    async def nodes(self) -> list[Node]:
        raise self._why

    async def login(self, node: Node) -> Login:
        raise self._why

    async def gone(self, names: Collection[str], identity: str) -> dict[str, tuple[Cause, str]]:
        return {}


def open_store(url: str) -> Store:
    return _places_at(url)[0]


def _places_at(url: str) -> tuple[Store, Vault]:
    if url.startswith("s3://"):
        from runner.backends.aws.calls import Account

        return _places_on(Account(None, None), url)
    path = Path(url).expanduser().absolute()
    if not path.is_dir():
        raise BadInput(f"There is no store at {url}.", "Give s3://bucket/prefix, or a folder.")
    return Folder(path), FileVault()


def _places_on(account: "Account", url: str) -> tuple[Store, Vault]:
    from runner.store.ssm_vault import SsmVault

    return account.store(url), SsmVault(account.client("ssm"), UNKNOWN)
