"""Machines that the user already has, named in a file and reached as `ssh` would reach them."""

import shlex
from collections.abc import Collection
from pathlib import Path

from infra.model.errors import BadInput
from infra.model.places import muster_home
from runner.cluster.node import Node
from runner.cluster.source import Login, Pool, Source
from runner.formats.hostfile import read_hostfile
from runner.node.task import Cause
from runner.progress import Progress
from runner.store.folder import FileVault, Folder

POOL = "hosts"


class HostsSource(Source):
    nodes_reach_store = False
    identity = "hosts"

    def __init__(self, path: Path, ssh_config: Path | None, progress: Progress) -> None:
        if ssh_config and not ssh_config.is_file():
            raise BadInput(f"There is no SSH config at {ssh_config}.", "Check the path.")
        defaults = (Path.home() / ".ssh" / "config",)
        self._config = (ssh_config,) if ssh_config else tuple(filter(Path.is_file, defaults))
        self.name = str(path)
        self.flags = shlex.join(
            ["--hosts", str(path), *(["--ssh-config", str(ssh_config)] if ssh_config else [])]
        )
        self._nodes = [
            Node(
                host.name, POOL, host.name, slots=host.slots, ssh_host=host.name, ssh_user=host.user
            )
            for host in read_hostfile(path, progress.note)
        ]
        count = len(self._nodes)
        self.pools = {POOL: Pool(POOL, count, count, count, self._nodes[0], resizable=False)}
        # One store for every hostfile, so that editing or moving the file loses no job.
        self.store = Folder(muster_home() / "store" / "_hosts")
        self.vault = FileVault()

    async def nodes(self) -> list[Node]:
        return list(self._nodes)

    async def login(self, node: Node) -> Login:
        return Login(node.ssh_host, node.ssh_port, node.ssh_user, config=self._config)

    async def gone(self, names: Collection[str], identity: str) -> dict[str, tuple[Cause, str]]:
        return {}  # nobody can tell us

    def owns(self, identity: str, node_names: Collection[str]) -> bool:
        return any(node.name in node_names for node in self._nodes)
