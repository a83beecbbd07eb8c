"""This machine's OpenSSH server, and the files that make one copy of it a node."""

import os
import pwd
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from infra.model.errors import BadInput

ADDRESS = "127.0.0.1"
MARKER = "MUSTER_LOCAL_NODE"
"""Carried by every process on a node. Its value is the node's folder, with a final slash."""

_SYSTEM_FOLDERS = "/usr/sbin:/usr/local/sbin:/sbin:/usr/bin"
_HELPER_FOLDERS = ("libexec", "lib/openssh", "libexec/openssh", "lib/ssh", "libexec/ssh")
_SFTP = "muster-sftp"


@dataclass(frozen=True)
class OpenSsh:
    """The installed OpenSSH server, and the user that it will log in."""

    sshd: Path
    sftp_server: Path
    version: tuple[int, int]
    user: str
    needs_pam: bool


def find(path: str) -> OpenSsh:
    """The installed server, or the reason why this machine cannot run local nodes."""
    found = shutil.which("sshd", path=f"{path}:{_SYSTEM_FOLDERS}")
    if found is None:
        raise _not_installed("sshd")
    sshd = Path(found).resolve()
    prefixes = (sshd.parent.parent, Path("/usr"))
    helpers = (prefix / name / "sftp-server" for prefix in prefixes for name in _HELPER_FOLDERS)
    sftp_server = next((helper for helper in helpers if helper.is_file()), None)
    if sftp_server is None:
        raise _not_installed("sftp-server")
    # A server too old for -V names its version in the usage message.
    said = subprocess.run([sshd, "-V"], capture_output=True, text=True, errors="replace")
    number = re.search(r"OpenSSH_(\d+)\.(\d+)", said.stdout + said.stderr)
    version = (int(number[1]), int(number[2])) if number else (0, 0)
    if version < (7, 8):  # SetEnv came with 7.8
        raise BadInput(f"{sshd} does not run as OpenSSH 7.8 or later.", "Upgrade OpenSSH.")
    user = _account()
    return OpenSsh(sshd, sftp_server, version, user, _password_is_locked(user))


def _not_installed(program: str) -> BadInput:
    return BadInput(
        f"A local stack needs OpenSSH's `{program}`, which is not installed.",
        "Run `make setup`, or install the openssh-server package.",
    )


def _account() -> str:
    try:
        account = pwd.getpwuid(os.getuid())
    except KeyError:
        raise BadInput(
            f"User id {os.getuid()} has no account, so OpenSSH cannot log it in to a local node.",
            "Add the account, or run as another user.",
        ) from None
    if Path(account.pw_shell).name in ("nologin", "false"):
        raise BadInput(
            f"The shell of user '{account.pw_name}' is {account.pw_shell}, "
            "so OpenSSH cannot run commands on a local node.",
            "Give the account a shell, or run as another user.",
        )
    return account.pw_name


def _password_is_locked(user: str) -> bool:
    """Without PAM, a server that can see the lock refuses the account's keys too."""
    try:
        with open("/etc/shadow", errors="replace") as shadow:
            return any(line.startswith(f"{user}:!") for line in shadow)
    except OSError:
        return False


def new_key() -> tuple[str, str]:
    """A private key, and its public line."""
    # Imported here because most callers only check that the servers are up.
    from infra import keys

    return (private := keys.new_key()), keys.public_half(private)


def server_config(openssh: OpenSsh, folder: Path, port: int, stack_keys: Path) -> str:
    home = folder / "home"
    variables = {"HOME": home, "MUSTER_BOOT_DIR": folder / "boot", MARKER: f"{folder}/"}
    key_files = (stack_keys, home / ".ssh" / "authorized_keys")
    settings = {
        "ListenAddress": f"{ADDRESS}:{port}",
        "HostKey": _quoted(folder / "host_key"),
        "PidFile": _quoted(folder / "sshd.pid"),
        "AuthenticationMethods": "publickey",
        "AuthorizedKeysFile": " ".join(_literal(file, openssh) for file in key_files),
        "AllowUsers": _quoted(openssh.user),
        "PermitRootLogin": "prohibit-password",
        # The stack's folder is private, but sshd would also judge those above it, such as /tmp.
        "StrictModes": "no",
        "PermitUserRC": "no",
        "PrintMotd": "no",
        "PrintLastLog": "no",
        "AllowTcpForwarding": "yes",
        "MaxStartups": "200",
        "MaxSessions": "200",
        "SetEnv": " ".join(_quoted(f"{name}={value}") for name, value in variables.items()),
        "Subsystem": f"sftp {_SFTP}",
        "ForceCommand": f'exec /bin/sh "${MARKER}"session.sh',
    }
    if openssh.needs_pam:
        settings["UsePAM"] = "yes"
    if openssh.version >= (9, 8):
        # Every client has the same address, so one client's penalty would shut out all.
        settings["PerSourcePenalties"] = "no"
    return "".join(f"{name} {value}\n" for name, value in settings.items())


def _quoted(value: object) -> str:
    return '"' + str(value).replace("\\", "\\\\").replace('"', '\\"') + '"'


def _literal(key_file: Path, openssh: OpenSsh) -> str:
    """sshd expands % in the name of a key file and, from 10.0, treats it as a glob."""
    text = str(key_file).replace("%", "%%")
    return _quoted(re.sub(r"([][*?\\])", r"\\\1", text) if openssh.version >= (10, 0) else text)


def session_script(openssh: OpenSsh, path: str) -> str:
    """sshd would use the account's real home and own shell. A node has its own, and bash."""
    return f"""\
export PATH={shlex.quote(path)}
cd "$HOME" || exit
command=${{SSH_ORIGINAL_COMMAND-}}
unset SSH_ORIGINAL_COMMAND
SHELL=$(command -v bash) || SHELL=/bin/bash
case $command in
"") exec "$SHELL" ;;
{_SFTP}) exec {shlex.quote(str(openssh.sftp_server))} ;;
*) exec "$SHELL" -c "$command" ;;
esac
"""
