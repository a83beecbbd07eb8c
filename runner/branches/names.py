"""The rule that names a git branch's stack."""

import hashlib
import re
import unicodedata

from infra.model.errors import BadInput

_SHAPE = re.compile(r"br-(?:[a-z0-9-]+-)?[0-9a-f]{16}")


def stack_name(branch: str) -> str:
    """The name of a branch's stack: a slug and a digest, lower case as file systems may fold.

    Stacks are found again by this name, so the rule can never change.
    """
    if not branch:
        raise BadInput("The branch's name is empty.", "Give one, such as feat/faster-loader.")
    digest = hashlib.sha256(branch.encode("utf-8", "surrogateescape")).hexdigest()[:16]
    plain = unicodedata.normalize("NFKD", branch).encode("ascii", "ignore").decode().lower()
    slug = "-".join(re.findall("[a-z0-9]+", plain))[:32].rstrip("-")
    return "-".join(filter(None, ["br", slug, digest]))


def is_branch_stack_name(stack: str) -> bool:
    return bool(_SHAPE.fullmatch(stack))
