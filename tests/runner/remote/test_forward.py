import os
import socket
import threading

import pytest

from runner import BadInput, Cluster, ClusterError
from tests import rig
from tests.rig import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hosts():
    with rig.LoopbackHosts(2) as made:
        yield made


@pytest.fixture
def cluster(hosts):
    with Cluster.from_hosts(hosts.hostfile, ssh_config=hosts.ssh_config) as opened:
        yield opened


@pytest.fixture
def service():
    """The port of a server that reads a request to its end, and answers with it reversed."""

    def serve():
        try:
            while True:
                with server.accept()[0] as client, client.makefile("rb") as request:
                    client.sendall(request.read()[::-1])
        except OSError:
            return

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield server.getsockname()[1]
        server.shutdown(socket.SHUT_RDWR)


def ask(port, data, address="127.0.0.1"):
    with socket.create_connection((address, port), timeout=60) as client:
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        with client.makefile("rb") as reply:
            return reply.read()


def test_bytes_pass_both_ways_on_loopback_alone_until_it_is_closed(cluster, service):
    data = os.urandom(5 << 20)
    with cluster.forward(service, on="node1") as forward:
        assert (forward.node.name, forward.remote_port) == ("node1", service)
        assert forward.local_port != service
        assert ask(forward.local_port, data) == data[::-1]
        with pytest.raises(ConnectionRefusedError):
            ask(forward.local_port, b"", "127.0.0.2")
    with pytest.raises(ConnectionRefusedError):
        ask(forward.local_port, b"")


def test_it_outlasts_a_lost_connection_and_ends_with_the_cluster(cluster, hosts, service):
    port = cluster.forward(service).local_port
    hosts.cut(0)
    hosts.heal(0)

    def answers():
        try:
            return ask(port, b"ab") == b"ba"
        except OSError:
            return False

    wait_for(answers)
    cluster.close()
    with pytest.raises(ConnectionRefusedError):
        ask(port, b"")


def test_a_node_on_this_machine_is_left_its_own_port(cluster, caplog):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free = probe.getsockname()[1]
    assert cluster.forward(free).local_port != free
    assert "Nothing listens" in caplog.text
    socket.create_server(("127.0.0.1", free)).close()


def test_bad_input(cluster, service):
    with pytest.raises(BadInput, match="already in use"):
        cluster.forward(service, local_port=service)
    with pytest.raises(BadInput, match="not a port"):
        cluster.forward(70000)
    with pytest.raises(BadInput, match="node0, node1"):
        cluster.forward(service, on="hosts")


def test_a_server_that_forbids_forwarding_is_named(loopback_hosts, service):
    hosts = loopback_hosts(1, sshd_options={"AllowTcpForwarding": "no"})
    with (
        Cluster.from_hosts(hosts.hostfile, ssh_config=hosts.ssh_config) as cluster,
        pytest.raises(ClusterError, match="AllowTcpForwarding"),
    ):
        cluster.forward(service)
