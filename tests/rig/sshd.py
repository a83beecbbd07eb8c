"""A real OpenSSH server with its own home folder, standing in for one machine."""

import getpass
import os
import pwd
import shlex
import shutil
import signal
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from .kept import Kept
from .paths import NODE_PATH, caller_path
from .waiting import wait_for

USER = getpass.getuser()


def write_key(path):
    """Write a new private key, and return its public half."""
    key = Ed25519PrivateKey.generate()
    aside = path.with_suffix(".new")
    aside.touch(mode=0o600)
    aside.write_bytes(
        key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.OpenSSH,
            serialization.NoEncryption(),
        )
    )
    aside.replace(path)
    public = key.public_key()
    text = public.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    return text.decode()


def sshd_binary():
    binary = shutil.which("sshd", path=caller_path())
    if binary is None:
        raise RuntimeError("sshd is not installed; `make test` installs it")
    return binary


def sshd_config(addresses, port, env, options):
    settings = {
        "Port": port,
        "PidFile": "none",
        "UsePAM": "no",
        "StrictModes": "no",
        "PasswordAuthentication": "no",
        "KbdInteractiveAuthentication": "no",
        "PermitUserRC": "no",
        "PrintMotd": "no",
        "SetEnv": " ".join(f'"{name}={value}"' for name, value in env.items()),
        **options,
    }
    lines = [f"{name} {value}" for name, value in settings.items()]
    return "\n".join(lines + [f"ListenAddress {address}" for address in addresses]) + "\n"


class Sshd:
    def __init__(self, folder, addresses, port, env=None, options=None):
        self.folder = Path(folder)
        self.home = self.folder / "home"
        self.addresses = list(addresses)
        self.port = port
        self.env = {"HOME": self.home, "PATH": NODE_PATH, "TMPDIR": self.folder / "tmp"}
        self.env.update(env or {})
        self.options = dict(options or {})
        self._log = self.folder / "sshd.log"
        self._kept = None
        for path in (self.home / ".ssh", self.folder / "tmp"):
            path.mkdir(parents=True)
        self._log.touch()
        self._write_shell_files()
        self.new_host_key()

    def _write_shell_files(self):
        # sshd starts a session in the account's real home, and a login shell resets PATH.
        real_home = shlex.quote(pwd.getpwuid(os.getuid()).pw_dir)
        (self.home / ".bashrc").write_text(f'if [ "$PWD" = {real_home} ]; then cd; fi\n')
        path = shlex.quote(self.env["PATH"])
        (self.home / ".profile").write_text(f"export PATH={path}\n. ~/.bashrc\n")

    def new_host_key(self):
        """sshd reads the key anew for each connection, so this takes effect at once."""
        self.host_key = write_key(self.folder / "host_key")

    def authorize(self, public_key):
        with open(self.home / ".ssh" / "authorized_keys", "a") as file:
            file.write(public_key.strip() + "\n")

    def start(self):
        if self._kept:
            return
        if os.getuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        expected = self._write_config()
        self._kept = Kept([sshd_binary(), "-D", "-e", "-f", self.folder / "sshd_config"], self._log)
        self._await_listening(expected)

    def listen_on(self, addresses):
        """Change addresses, leaving sessions alone."""
        if addresses == self.addresses:
            return
        self.addresses = addresses
        for process in self._kept.processes() if self._kept else []:
            if "[listener]" in process.command:
                expected = self._write_config()
                os.kill(process.pid, signal.SIGHUP)
                self._await_listening(expected)

    def _write_config(self):
        """Return how many "Server listening" lines the log holds once the config is in use."""
        options = {
            "HostKey": self.folder / "host_key",
            "AuthorizedKeysFile": self.home / ".ssh" / "authorized_keys",
            "Subsystem": f"sftp internal-sftp -d {self.home}",
            **self.options,
        }
        config = sshd_config(self.addresses, self.port, self.env, options)
        (self.folder / "sshd_config").write_text(config)
        return self.log().count("Server listening") + len(self.addresses)

    def _await_listening(self, expected):
        try:
            wait_for(lambda: self.log().count("Server listening") >= expected, "sshd", 30)
        except TimeoutError:
            self.kill()
            raise RuntimeError(f"sshd did not start:\n{self.log()}") from None

    def kill(self):
        """Cut the power: the server and everything started through it vanish."""
        kept, self._kept = self._kept, None
        if kept:
            kept.kill()

    def processes(self):
        everything = self._kept.processes() if self._kept else []
        return [process for process in everything if not process.name.startswith("sshd")]

    def log(self):
        return self._log.read_text(errors="replace")

    def connections(self):
        """How many logins the server has accepted."""
        return self.log().count("Accepted publickey")
