"""Which branches exist."""

import os
import subprocess
from pathlib import Path

from infra.model.errors import ClusterError

_HEADS = "refs/heads/"


def live_branches(folder: Path) -> set[str]:
    """Those here and on every remote. Each remote is asked, as a CI checkout has only one branch.

    An answer that may be incomplete is an error: stacks get destroyed on the strength of it.
    """
    refs = _git(folder, "for-each-ref", "--format=%(refname)", _HEADS)
    for remote in _git(folder, "remote"):
        refs += [
            line.partition("\t")[2] for line in _git(folder, "ls-remote", "--heads", "--", remote)
        ]
    if not refs:
        raise ClusterError("Git knows of no branch at all.")
    return {ref.removeprefix(_HEADS) for ref in refs}


def _git(folder: Path, *words: str) -> list[str]:
    try:
        done = subprocess.run(
            ["git", *words],
            cwd=folder,
            env=os.environ | {"GIT_TERMINAL_PROMPT": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=120,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ClusterError(f"`git {words[0]}` did not run: {error}") from None
    if done.returncode:
        said = os.fsdecode(done.stderr).strip().partition("\n")[0]
        raise ClusterError(f"`git {words[0]}` failed: {said}")
    # As bytes, since a name may hold what Unicode counts as the end of a line.
    return [os.fsdecode(line) for line in done.stdout.splitlines()]
