"""Isolated hosts on a switch that leads nowhere else.

The switch has a network namespace of its own. When the last process in it ends, after a crash
too, the kernel removes the bridge and this machine's link to it.
"""

import os
import shutil
import subprocess

from ..addresses import claim
from ..hosts import Hosts
from ..kept import Kept
from ..paths import SYSTEM_PATH
from ..waiting import wait_for
from .host import Host, idler

# A neighbour entry with a hardware address that nobody has drops packets silently.
TO_NOBODY = "lladdr 02:00:00:00:00:ff nud permanent"


def unavailable():
    """Why this machine cannot make isolated hosts, or None."""
    if os.getuid() != 0:
        return "isolated hosts need root"
    for tool in ("unshare", "nsenter", "setpriv", "ip"):
        if not shutil.which(tool, path=SYSTEM_PATH):
            return f"isolated hosts need `{tool}`"
    return None


def ip(commands, inside=None):
    enter = ["nsenter", f"--target={inside}", "--net"] if inside else []
    argv = [*enter, "ip", "-batch", "-"]
    subprocess.run(
        argv, input="\n".join(commands), text=True, check=True, env={"PATH": SYSTEM_PATH}
    )


class IsolatedHosts(Hosts):
    def __init__(self, count=2, slots=None, home_mb=None, sshd_options=None):
        super().__init__(port=22)
        self._claim, number = claim("isolated", range(1, 250))
        self._prefix = f"198.19.{number}"  # reserved for benchmarks, so nobody's real network
        self._link = f"muster{number}"
        self._switch = None
        try:
            self._build_switch()
            for index in range(count):
                self._add_host(index, home_mb)
            for host in self:
                host.prepare(self.public_key, self.nodes, sshd_options)
                host.start()
        except BaseException:
            self.close()
            raise
        self.write_files(slots)

    def _build_switch(self):
        log = self.folder / "switch.log"
        self._switch = Kept(["/usr/bin/env", "unshare", "--net", "sleep", "infinity"], log)
        self._switch_pid = idler(self._switch, log)
        # The kernel frees a previous owner's link a moment after that owner ends.
        wait_for(lambda: not os.path.exists(f"/sys/class/net/{self._link}"), "the old link to go")
        ip(
            [
                f"link add name {self._link} type veth peer name uplink netns {self._switch_pid}",
                f"address add {self._prefix}.1/24 dev {self._link}",
                f"link set {self._link} up",
            ]
        )
        self._on_switch(
            "link add name switch type bridge",
            "link set dev switch up",
            "link set dev uplink master switch up",
        )

    def _on_switch(self, *commands):
        ip(commands, self._switch_pid)

    def _add_host(self, index, home_mb):
        host = Host(self.folder, f"host{index}", f"{self._prefix}.{index + 10}", home_mb)
        self.nodes.append(host)
        self._on_switch(
            f"link add name port{index} type veth peer name eth0 netns {host.pid}",
            f"link set port{index} master switch up",
        )
        ip([f"address add {host.address}/24 dev eth0"], host.pid)

    def add_bridge(self, name, address):
        """Gives every host a bridge with one address, which leads nowhere, as Docker's does."""
        for host in self:
            commands = [
                f"link add name {name} type bridge",
                "link add name inner type veth peer name outer",  # or the bridge has no carrier
                f"link set dev outer master {name} up",
                "link set dev inner up",
                f"address add {address} dev {name}",
                f"link set dev {name} up",
            ]
            ip(commands, host.pid)

    def run(self, host, argv, **options):
        return self[host].run(argv, **options)

    def boot(self, host, user_data, **options):
        return self[host].boot(user_data, **options)

    def processes(self, host=None):
        chosen = self.nodes if host is None else [self[host]]
        return [process for each in chosen for process in each.processes()]

    def kill(self, host):
        """The host falls silent, and all its processes end. Its disk stays."""
        self[host].kill()

    def start(self, host):
        self[host].start()

    def partition(self, one, other=None):
        """Silently drop traffic between two hosts, or between one and this machine."""
        if other is None:
            self._misdirect(self[one], f"{self._prefix}.1")
            ip([f"neigh replace {self[one].address} dev {self._link} {TO_NOBODY}"])
        else:
            self._misdirect(self[one], self[other].address)
            self._misdirect(self[other], self[one].address)

    def _misdirect(self, host, address):
        ip([f"neigh replace {address} dev eth0 {TO_NOBODY}"], host.pid)

    def heal(self):
        ip([f"neigh flush dev {self._link} nud permanent"])
        for host in self:
            ip(["neigh flush dev eth0 nud permanent"], host.pid)

    def close(self):
        for host in self:
            host.close()
        if self._switch:
            self._switch.kill()
        self._claim.close()
        super().close()
