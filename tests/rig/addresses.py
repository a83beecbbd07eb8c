"""Addresses and ports that no other rig on this machine is using."""

import ipaddress
import socket
from urllib.parse import urlsplit


class Network:
    """A loopback /16 and a port, ours until `close` or the end of this process."""

    def __init__(self):
        self._claim, self.number = claim("loopback", range(20, 250))
        self.cidr = f"127.{self.number}.0.0/16"
        self._port_holder = socket.socket()
        self._port_holder.bind(("127.0.0.1", 0))
        self.port = self._port_holder.getsockname()[1]

    def close(self):
        self._claim.close()
        self._port_holder.close()


def claim(kind, numbers):
    """Take a free number. An abstract socket holds it, so a crash gives it back."""
    for number in numbers:
        holder = socket.socket(socket.AF_UNIX)
        try:
            holder.bind(f"\0muster-rig-{kind}-{number}")
        except OSError:
            holder.close()
        else:
            return holder, number
    raise RuntimeError(f"every {kind} network is taken")


def is_loopback_url(url):
    try:
        return ipaddress.ip_address(urlsplit(url).hostname or "").is_loopback
    except ValueError:
        return False
