"""Fetching a job's code from git, on this machine, to be sent like a working directory.

So every node runs one commit, nodes need neither git nor a route to the server, and the token
never leaves this machine.
"""

import base64
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from infra.model.errors import BadInput
from infra.model.job import Git
from infra.model.paths import muster_home

_KEPT_CHECKOUTS = 8


def describe(workdir: Path) -> tuple[str | None, bool]:
    """The commit that `workdir` is at, if any, and whether it differs from it."""
    if not shutil.which("git"):
        return None, False
    argv = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--", "."]
    status = subprocess.run(argv, cwd=workdir, capture_output=True, text=True, errors="replace")
    if found := re.search(r"^# branch\.oid ([0-9a-f]+)$", status.stdout, re.M):
        return found[1], any(line[0] != "#" for line in status.stdout.splitlines())
    return None, False


def check_out(git: Git) -> tuple[Path, str]:
    """A folder that holds the commit, with its submodules, and that commit's id."""
    if not shutil.which("git"):
        raise BadInput("The job names a `git` repository, and git is not on PATH.", "Install git.")
    url = os.path.abspath(git.url) if os.path.isdir(git.url) else git.url
    home = muster_home() / "cache" / "git" / hashlib.sha256(os.fsencode(url)).hexdigest()[:16]
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    env = {**os.environ, "GIT_TERMINAL_PROMPT": "0", **_credentials(git)}

    with tempfile.TemporaryDirectory(dir=home, prefix=".") as staging:
        folder = Path(staging, "code")

        def run(*words: str) -> str:
            result = subprocess.run(
                ["git", *words], cwd=folder, env=env, capture_output=True, errors="replace"
            )
            if result.returncode:
                said = next(iter(result.stderr.strip().splitlines()), "")
                fix = "Check `git.url`, `git.ref`, and `git.token_secret` if it is private."
                raise BadInput(f"Cannot fetch {git.ref} from {git.url}: {said}", fix)
            return result.stdout.strip()

        folder.mkdir()
        run("init", "--quiet")
        run("remote", "add", "origin", url)
        try:
            run("fetch", "--quiet", "--depth=1", "origin", git.ref)
            commit = run("rev-parse", "FETCH_HEAD^{commit}")
        except BadInput as error:  # a server gives out no commit by a shortened id
            if len(git.ref) < 4 or git.ref.strip("0123456789abcdef"):
                raise error from None
            run("fetch", "--quiet", "--tags", "origin")
            commit = run("rev-parse", "--verify", f"{git.ref}^{{commit}}")
        run("checkout", "--quiet", "--detach", commit)
        run("submodule", "--quiet", "update", "--init", "--recursive")
        # What is committed is sent, even where a .gitignore matches it.
        for rules in folder.rglob(".gitignore"):
            rules.unlink()
        try:
            folder.rename(home / commit)
        except OSError:  # it is here already
            os.utime(home / commit)
    newest_first = sorted(home.glob("[0-9a-f]*"), key=os.path.getmtime, reverse=True)
    for old in newest_first[_KEPT_CHECKOUTS:]:
        shutil.rmtree(old, ignore_errors=True)
    return home / commit, commit


def _credentials(git: Git) -> dict[str, str]:
    """Gives git the token in its environment, so on no command line, and for this server only."""
    if not git.token_secret:
        return {}
    if not (token := os.environ.get(git.token_secret)):
        name = git.token_secret
        raise BadInput(f"The secret {name} is not set here.", f"Run `export {name}=...` first.")
    basic = base64.b64encode(f"x-access-token:{token}".encode()).decode()
    server = "/".join(git.url.split("/")[:3])
    return {
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": f"http.{server}/.extraHeader",
        "GIT_CONFIG_VALUE_0": f"Authorization: Basic {basic}",
    }
