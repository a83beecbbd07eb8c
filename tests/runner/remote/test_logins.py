"""Wherever `ssh` gets in with a config, an agent or a certificate, Muster does, with that key."""

import random
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from runner import Cluster
from tests import rig
from tests.rig.sshd import USER

pytestmark = pytest.mark.slow

KINDS = {"ed25519": [], "ecdsa": [], "rsa": ["-b", "1024"]}  # short, to be made quickly
WRONG = [f"wrong{number}-{kind}" for number, kind in enumerate([*KINDS] * 3)]
LISTED = [f"listed-{kind}" for kind in KINDS]
CERTIFIED = [f"certified-{kind}" for kind in KINDS]
FORMS = ["private", "both", "locked", "public"]


def keygen(*words):
    subprocess.run(["ssh-keygen", "-q", *words], check=True, capture_output=True)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Each key, its public half, a locked copy, and for some a certificate."""
    folder = tmp_path_factory.mktemp("keys")
    for name in ["authority-ed25519", "host-ecdsa", *WRONG, *LISTED, *CERTIFIED]:
        kind = name.partition("-")[2]
        keygen("-t", kind, *KINDS[kind], "-N", "", "-f", folder / name)
        shutil.copy(folder / name, folder / f"{name}.locked")
        keygen("-p", "-a", "1", "-N", "a passphrase", "-f", folder / f"{name}.locked")
    sign = ["-s", folder / "authority-ed25519", "-I", "test"]
    for name in CERTIFIED:
        keygen(*sign, "-n", USER, "-O", "extension:team@example.com=vision", folder / name)
    for name in WRONG[:3]:
        keygen(*sign, "-n", "somebody-else", folder / name)
    return folder


@pytest.fixture(scope="module")
def hosts(keys):
    """node0 is logged in to, and has two host keys and a certificate. The others are jumps."""
    with rig.LoopbackHosts(3) as made:
        made.kill(0)
        (keys / "host.pub").write_text(made[0].host_key)
        keygen("-s", keys / "authority-ed25519", "-I", "test", "-h", keys / "host.pub")
        made[0].options = {
            "TrustedUserCAKeys": keys / "authority-ed25519.pub",
            "hostkey": keys / "host-ecdsa",  # sshd reads both spellings
            "HostCertificate": keys / "host-cert.pub",
        }
        made.start(0)
        for name in LISTED:
            made[0].authorize((keys / f"{name}.pub").read_text())
        yield made


@contextmanager
def agent_holding(files):
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        socket = Path(folder, "s")
        with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.PIPE) as agent:
            try:
                agent.stdout.readline()
                if files:
                    add = [shutil.which("ssh-add"), "-q", *files]
                    subprocess.run(add, env={"SSH_AUTH_SOCK": socket}, check=True)
                yield socket
            finally:
                agent.kill()


class Login:
    """One user's way to node0, which is tried with `ssh` and with Muster."""

    def __init__(self, hosts, keys, folder):
        self.hosts, self.keys, self.folder = hosts, keys, folder
        self.lines, self.in_agent = [], []
        self.known = f"[{hosts[0].address}]:{hosts.port} {hosts[0].host_key}"

    def copy(self, source, name):
        return shutil.copy(self.keys / source, self.folder / name)

    def name_key(self, name, form="both"):
        path = self.folder / name
        if form != "public":
            self.copy(f"{name}.locked" if form == "locked" else name, name)
        if form in ("both", "public"):
            self.copy(f"{name}.pub", f"{name}.pub")
        self.lines.append(f"IdentityFile {path}{'.pub' * (form == 'public')}")

    def hold(self, name, with_certificate=False):
        if with_certificate:  # ssh-add takes the one that lies beside the key
            self.copy(f"{name}-cert.pub", f"held-{name}-cert.pub")
        self.in_agent.append(self.copy(name, f"held-{name}"))

    def write(self, socket):
        hosts, known = self.hosts, self.folder / "known_hosts"
        known.write_text(
            "".join(f"[{n.address}]:{hosts.port} {n.host_key}\n" for n in hosts.nodes[1:])
            + self.known
        )
        # An IPv6 address stands for each jump host, so that the machine needs no IPv6.
        jumps = "".join(
            f"Host {n.name} {n.address} ::ffff:{n.address}\nHostName {n.address}\n"
            f"IdentityFile {hosts.identity}\nIdentitiesOnly yes\n"
            for n in hosts.nodes[1:]
        )
        (self.folder / "config").write_text(
            "\n".join(["Host node0", f"HostName {hosts[0].address}", *self.lines, jumps])
            + f"Host *\nPort {hosts.port}\nBatchMode yes\nIdentityAgent {socket}\n"
            f"IdentityFile {self.folder}/missing\nUserKnownHostsFile {known}\n"
        )
        return self.folder / "config"

    def accepted(self, attempt):
        """The attempt's result, and the key that node0 let in, if any."""
        before = len(self.hosts[0].log())
        result = attempt()
        return result, re.findall(r"Accepted publickey.* ssh2: (.*)", self.hosts[0].log()[before:])

    def compare(self):
        """Checks that Muster gets in where ssh does. Returns ssh's result, and Muster's."""

        def ssh(words):
            return subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True)

        with agent_holding(self.in_agent) as socket:
            config = self.write(socket)
            theirs, their_key = self.accepted(lambda: ssh(["ssh", "-F", config, "node0", "true"]))
            with Cluster.from_hosts("node0,", ssh_config=config) as cluster:
                (ours,), our_key = self.accepted(lambda: cluster.run("true"))
                if theirs.returncode == 0:
                    assert (ours.error, our_key) == (None, their_key), config.read_text()
                    through_us = ssh(cluster.ssh_command("node0", "true"))
                    assert through_us.returncode == 0, through_us.stderr + config.read_text()
        return theirs, ours

    def both_get_in(self):
        theirs, ours = self.compare()
        assert (theirs.returncode, ours.exit_code) == (0, 0), theirs.stderr


@pytest.fixture
def login(hosts, keys, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    return Login(hosts, keys, tmp_path)


def hop(node, port, rng):
    host = rng.choice([node.name, node.address, f"[{node.address}]", f"[::ffff:{node.address}]"])
    text = rng.choice(["", f"{USER}@"]) + host + rng.choice(["", f":{port}"])
    return f"ssh://{text}" if "[" not in host and rng.random() < 0.25 else text


def fill_at_random(login, rng):
    hosts, keys = login.hosts, login.keys
    names = rng.sample(WRONG, rng.randint(2, 9)) + rng.sample(LISTED + CERTIFIED, 2)
    for name in rng.sample(names, len(names)):
        has_certificate = (keys / f"{name}-cert.pub").exists()
        where = rng.choice(["beside", "option", "agent"]) if has_certificate else None
        if rng.random() < (0.25 if name in WRONG else 0.8):
            login.name_key(name, rng.choice(FORMS))
        if where == "beside":
            login.copy(f"{name}-cert.pub", f"{name}-cert.pub")
        elif where == "option":
            login.lines.append(f"CertificateFile {keys / name}-cert.pub")
        if where == "agent" or rng.random() < 0.7:
            login.hold(name, with_certificate=where == "agent")
    login.lines += rng.choice([[], [], ["IdentitiesOnly yes"]])
    login.lines += rng.choice([[], [], [], ["PubkeyAcceptedAlgorithms -ecdsa*"]])
    if jumps := rng.sample(hosts.nodes[1:], rng.choice([0, 0, 0, 1, 2])):
        login.lines.append("ProxyJump " + ",".join(hop(n, hosts.port, rng) for n in jumps))
    second = f"[{hosts[0].address}]:{hosts.port} " + (keys / "host-ecdsa.pub").read_text()
    authority = "@cert-authority * " + (keys / "authority-ed25519.pub").read_text()
    login.known = rng.choice([login.known, second, authority])


@pytest.mark.parametrize("seed", range(16))
def test_muster_gets_in_wherever_ssh_does(login, seed):
    fill_at_random(login, random.Random(seed))
    theirs, ours = login.compare()
    if theirs.returncode:
        # Muster may still get in, since it wastes no try on a key that nothing can sign for.
        assert re.search("Too many authentication|Permission denied", theirs.stderr)
        assert not ours.error or re.search("too many authentication|refuses your SSH", ours.error)


@pytest.mark.parametrize("hops", ["{1}", "{user}@{1}:{port},[::ffff:{2}]", "[{2}]:{port},{1}"])
def test_jump_hosts_by_address(login, hosts, hops):
    login.name_key("listed-ed25519")
    addresses = [node.address for node in hosts]
    login.lines.append("ProxyJump " + hops.format(*addresses, user=USER, port=hosts.port))
    login.both_get_in()


@pytest.mark.parametrize("form", ["locked", "public"])
def test_the_last_of_eight_keys_in_the_agent_is_first_when_it_is_named(login, form):
    for name in [*WRONG[:7], "listed-rsa"]:
        login.hold(name)
    login.name_key("listed-rsa", form)
    login.both_get_in()


def test_a_certificate_in_a_file_whose_key_is_in_the_agent(login, keys):
    for name in [*WRONG[:7], "certified-ecdsa"]:
        login.hold(name)
    login.lines.append(f"CertificateFile {keys}/certified-ecdsa-cert.pub")
    login.both_get_in()


def test_an_rsa_certificate_in_the_agent_needs_only_the_last_try(login):
    for name in WRONG[:4]:
        login.hold(name)
    login.hold("certified-rsa", with_certificate=True)  # the bare key is the fifth
    login.both_get_in()


def test_too_many_keys_are_named_as_the_reason(login):
    for name in [*WRONG[:7], "listed-ed25519"]:
        login.hold(name)
    theirs, ours = login.compare()
    assert "Too many authentication failures" in theirs.stderr
    assert "too many authentication failures" in ours.error
    assert "IdentitiesOnly yes" in ours.error


def test_a_proxy_command_runs_in_the_users_shell(login, monkeypatch):
    monkeypatch.setenv("SHELL", shutil.which("bash"))
    login.name_key("listed-ed25519")
    login.lines.append(f"ProxyCommand ssh -F {login.folder}/config -W %h:%p node{{1..1}}")
    login.both_get_in()


def test_a_bind_address_is_where_the_connection_comes_from(login, hosts):
    login.name_key("listed-ed25519")
    login.lines += [f"HostKeyAlias [{hosts[0].address}]:{hosts.port}", "BindAddress 127.0.0.77"]
    with agent_holding([]) as socket:
        config = login.write(socket)
        # Past the relay, which would hide the address.
        config.write_text(f"HostName {hosts[0].addresses[0]}\n" + config.read_text())
        with Cluster.from_hosts("node0,", ssh_config=config) as cluster:
            assert cluster.run("echo $SSH_CLIENT")[0].stdout.startswith("127.0.0.77 ")
