"""The backend of `--hosts`: machines that the user already has, reached as `ssh` would."""

import hashlib
import os
import shlex
import shutil
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from infra.model.errors import BadInput
from infra.model.paths import muster_home
from runner.concurrency import gather_or_cancel
from runner.domain.backend import HOSTS, Backend, Login, Pool
from runner.domain.hardware import NodeSpec, SSHConfig
from runner.domain.node import Node
from runner.formats.host import Host
from runner.formats.hostfile import read_hosts
from runner.node.protocol import Cause
from runner.progress import Progress
from runner.remote.routes import Routes
from runner.spec.nodes import from_host
from runner.store.folder import FileVault, FolderStore

POOL = "hosts"


class HostsBackend(Backend):
    """The machines that a hostfile lists, as one pool of fixed size."""

    nodes_reach_store = knows_hardware = False
    shares_store = True
    identity = HOSTS

    def __init__(self, path: Path, ssh_config: Path | None, progress: Progress) -> None:
        if ssh_config and not ssh_config.is_file():
            raise BadInput(f"There is no SSH config at {ssh_config}.", "Check the path.")
        defaults = (Path.home() / ".ssh" / "config",)
        self._config = (ssh_config,) if ssh_config else tuple(filter(Path.is_file, defaults))
        self.name = str(path)
        self.flags = shlex.join(
            ["--hosts", str(path), *(["--ssh-config", str(ssh_config)] if ssh_config else [])]
        )
        self._hosts = {host.name: host for host in read_hosts(path, progress.note)}
        self._nodes = [_node(host) for host in self._hosts.values()]
        self._folder = path.parent
        self._progress = progress
        self._key_files: dict[str, str | None] = {}
        count = len(self._nodes)
        self.pools = {POOL: Pool(POOL, count, count, count, self._nodes[0], resizable=False)}
        # One store for every hostfile, so that editing or moving the file loses no job.
        self.store = FolderStore(muster_home() / "store" / "_hosts")
        self.vault = FileVault()
        places = [self.queue_id, *map(os.path.realpath, self._config)]
        self.origin = hashlib.sha256(ascii(places).encode()).hexdigest()[:16]

    @property
    def queue_id(self) -> str:
        """An id made from the hostfile's path, so that each has its own queue in the one store."""
        place = os.path.realpath(self.name) if os.path.exists(self.name) else self.name
        return "hosts-" + hashlib.sha256(os.fsencode(place)).hexdigest()[:12]

    async def hardware(self, nodes: Sequence[Node], progress: Progress) -> list[NodeSpec]:
        routes = Routes()

        async def as_ssh_sees_it(node: Node) -> NodeSpec:
            spec = from_host(self._hosts[node.name])
            if (node.ssh_user and node.ssh_port) or not shutil.which("ssh"):
                return spec
            route = await routes.of(await self.login(node))
            ssh = replace(spec.ssh or SSHConfig(), username=route.user, port=route.port)
            return replace(spec, ssh=ssh)

        return await gather_or_cancel(map(as_ssh_sees_it, nodes))

    async def nodes(self) -> list[Node]:
        return list(self._nodes)

    async def login(self, node: Node) -> Login:
        ssh = self._hosts[node.name].ssh if node.name in self._hosts else None
        key = self._find_key(ssh.key_file) if ssh and ssh.key_file else None
        return Login(node.ssh_host, node.ssh_port, node.ssh_user, key_file=key, config=self._config)

    def _find_key(self, given: str) -> str | None:
        """The key file's path here, if any. AutoDist's is on the chief, and other keys may do."""
        if given not in self._key_files:
            path = os.path.expanduser(given)
            places = [os.path.abspath(path), os.path.abspath(self._folder / path)]
            self._key_files[given] = next(filter(os.path.isfile, places), None)
            if not self._key_files[given]:
                self._progress.warn(
                    f"{self.name}: key_file {given} is not on this machine, "
                    "so your SSH config and agent are used."
                )
        return self._key_files[given]

    async def gone(self, names: Collection[str], identity: str) -> dict[str, tuple[Cause, str]]:
        return {}  # nothing tells a dead machine from one out of reach


def _node(host: Host) -> Node:
    activate = None
    if host.ssh:
        from runner.formats.autodist import activation

        activate = activation(host.ssh)
    return Node(
        host.name,
        POOL,
        host.address,
        slots=host.slots,
        accelerator="nvidia" if host.gpus else None,
        accelerators=len(host.gpus or ()),
        gpus=host.gpus,
        activate=activate,
        ssh_host=host.address,
        ssh_port=host.port,
        ssh_user=host.user,
        alias=host.name if host.shares_address else None,
    )
