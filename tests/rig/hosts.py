"""What a user with machines of their own has: a hostfile, an SSH config and known hosts."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from .sshd import USER, write_key


class Hosts:
    """Subclasses fill `nodes`, each with a `name`, an `address` and a `host_key`."""

    def __init__(self, port):
        self.port = port
        self.nodes = []
        self.folder = Path(tempfile.mkdtemp(prefix="rig-hosts-"))
        self.hostfile = self.folder / "hostfile"
        self.ssh_config = self.folder / "ssh_config"
        self.known_hosts = self.folder / "known_hosts"
        self.identity = self.folder / "identity"
        self.public_key = write_key(self.identity)

    @property
    def args(self):
        return ["--hosts", str(self.hostfile), "--ssh-config", str(self.ssh_config)]

    def __iter__(self):
        return iter(self.nodes)

    def __len__(self):
        return len(self.nodes)

    def __getitem__(self, node):
        """A node, given as itself, its index or its name."""
        if isinstance(node, str):
            return {each.name: each for each in self.nodes}[node]
        return self.nodes[node] if isinstance(node, int) else node

    def write_files(self, slots=None):
        suffix = f" slots={slots}" if slots else ""
        self.hostfile.write_text("".join(f"{node.name}{suffix}\n" for node in self))
        name = "{}" if self.port == 22 else f"[{{}}]:{self.port}"
        self.known_hosts.write_text(
            "".join(f"{name.format(node.address)} {node.host_key}\n" for node in self)
        )
        self.ssh_config.write_text(
            "".join(f"Host {node.name}\n  HostName {node.address}\n" for node in self)
            + f"Host *\n  User {USER}\n  Port {self.port}\n  IdentityFile {self.identity}\n"
            f"  IdentitiesOnly yes\n  UserKnownHostsFile {self.known_hosts}\n"
            "  StrictHostKeyChecking yes\n  BatchMode yes\n"
        )

    def ssh_argv(self, node, command):
        return ["ssh", "-F", str(self.ssh_config), self[node].name, command]

    def ssh(self, node, command, timeout=60):
        """Run a shell command through OpenSSH's own client."""
        return subprocess.run(
            self.ssh_argv(node, command),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    def close(self):
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
