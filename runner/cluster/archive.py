"""A store with no machines behind it: a stack that was destroyed, or `--store` alone."""

import shlex
from collections.abc import Collection
from pathlib import Path

from infra.model.errors import BadInput, MusterError
from infra.model.files import read_yaml
from infra.model.places import aws_store, local_store
from runner.cluster.node import Node
from runner.cluster.source import Login, Source
from runner.node.task import Cause
from runner.stack.pulumi_cli import Project, short_name
from runner.store.base import Store
from runner.store.folder import FileVault, Folder


class ArchiveSource(Source):
    identity = ""

    def __init__(self, store: Store, flags: str, why: MusterError) -> None:
        self.store = store
        self.vault = FileVault()
        self.name = store.url
        self.flags = flags
        self.pools = {}
        self._why = why

    @classmethod
    def of_store(cls, url: str) -> "ArchiveSource":
        why = BadInput("A store alone has no nodes.", "Give --stack NAME or --hosts FILE.")
        return cls(open_store(url), f"--store {shlex.quote(url)}", why)

    @classmethod
    def of_stack(cls, project: Project, stack: str, why: MusterError) -> "ArchiveSource":
        """Finds the store as `pulumi up` did, from the stack's name and its config file."""
        name, file = short_name(stack), project.stack_file(stack)
        config = ((read_yaml(file) or {}).get("config") if file.exists() else None) or {}
        store: Store = Folder(Path(local_store(project.name, name)))
        if config and str(config.get("muster:backend")).lower() != "local":
            from runner.cluster.aws.account import Account

            account = Account(config.get("aws:region"), config.get("aws:profile"))
            url = aws_store(
                config.get("muster:store"), account.id, account.region, project.name, name
            )
            store = account.store(url)
        elif not config and not store.folders("jobs/"):
            raise why
        return cls(store, f"--stack {stack}", why)

    async def nodes(self) -> list[Node]:
        raise self._why

    async def login(self, node: Node) -> Login:
        raise self._why

    async def gone(self, names: Collection[str], identity: str) -> dict[str, tuple[Cause, str]]:
        return {}


def open_store(url: str) -> Store:
    if url.startswith("s3://"):
        from runner.cluster.aws.account import Account

        return Account(None, None).store(url)
    path = Path(url).expanduser().absolute()
    if not path.is_dir():
        raise BadInput(f"There is no store at {url}.", "Give s3://bucket/prefix, or a folder.")
    return Folder(path)
