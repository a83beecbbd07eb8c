"""Hosts that are OpenSSH servers on loopback addresses, each behind a relay."""

from .addresses import Network
from .hosts import Hosts
from .relay import Relay
from .sshd import Sshd


class LoopbackNode(Sshd):
    def __init__(self, folder, network, index, env, options):
        self.name = f"node{index}"
        self.address = f"127.{network.number}.1.{index + 1}"
        behind_relay = f"127.{network.number}.2.{index + 1}"
        super().__init__(folder / self.name, [behind_relay], network.port, env, options)
        self.relay = Relay((self.address, network.port), (behind_relay, network.port))


class LoopbackHosts(Hosts):
    def __init__(self, count=2, slots=None, sshd_options=None, env=None):
        self._network = Network()
        super().__init__(self._network.port)
        env = {"AWS_EC2_METADATA_DISABLED": "true", **(env or {})}
        for index in range(count):
            self.nodes.append(LoopbackNode(self.folder, self._network, index, env, sshd_options))
            self[index].authorize(self.public_key)
            self.start(index)
        self.write_files(slots)

    def _chosen(self, node):
        return self.nodes if node is None else [self[node]]

    def processes(self, node=None):
        """What runs on a node (default: on any), apart from sshd."""
        return [process for each in self._chosen(node) for process in each.processes()]

    def kill(self, node):
        """The node vanishes with all its processes. Its files stay."""
        self[node].kill()
        self[node].relay.close()

    def start(self, node):
        self[node].start()
        self[node].relay.open()

    def cut(self, node=None, silent=False):
        """Break SSH to a node (default: all). A silent cut closes nothing: clients just hang."""
        for each in self._chosen(node):
            each.relay.stall() if silent else each.relay.close()

    def heal(self, node=None):
        for each in self._chosen(node):
            each.relay.open()

    def drop_handshakes(self, count, node=None):
        for each in self._chosen(node):
            each.relay.handshakes_to_drop = count

    def close(self):
        for node in self:
            self.kill(node)
        self._network.close()
        super().close()
