"""Spots what may be a credential, so that an import leaves it out. When in doubt, it is one."""

import re
from collections.abc import Iterator

from runner.formats.fields import Field

_SECRET_WORD = (
    r"(?:secret|token(?!iz)|passw(?:or)?d|passphrase|credential|(?<![a-z])(?:pass|pat|auth)(?![a-z])"
    r"|(?:api|access|private|license|session)[-_]?key|_key(?![\w-]))"
)
_NAME = re.compile(_SECRET_WORD, re.IGNORECASE)
# A value that is only `$NAME` or `$(command)` holds nothing itself.
_LITERAL = r"""["']?(?![$`"'|;&])\S"""
_IN_TEXT = re.compile(
    "|".join(
        (
            rf"""{_SECRET_WORD}[\w.-]{{0,40}}["']?\s?(?:=(?!=)|:)\s?{_LITERAL}""",
            rf"(?:(?:--|\bset\s+)[\w.-]{{0,40}}{_SECRET_WORD}|--key\b)[\w.]{{0,40}}"
            rf"[ =]+(?!-){_LITERAL}",
            rf"\blogin\b[^;&|\n]{{0,200}}\s-[pt]\s*{_LITERAL}",
            rf"\b(?:wandb\s+login(?:\s+--\w+)*|sshpass\s+-p|bearer|password)\s+(?!-){_LITERAL}",
            rf"\b(?:echo|printf)\s+{_LITERAL}[^|\n]{{0,500}}\|[^|\n]{{0,200}}(?:login|chpasswd)",
            rf"\bcurl\b[^;&|\n]{{0,200}}\s(?:-u|--user)[ =]?[^\s:]{{1,100}}:{_LITERAL}",
            r"://[^/\s:@]{0,200}:(?!\$)[^/\s@]{1,500}@|https?://(?!\$)[^/\s:@]{1,500}@",
            r"[?&](?:X-Amz-Signature|sig|signature|key)=|hooks\.slack\.com/",
            r"(?-i:\b(?:AKIA|ASIA)[A-Z0-9]{16})|PRIVATE KEY",
            r"\b(?:gh[pousr]_|github_pat_|glpat-|hf_(?=[a-z0-9]{20})|sk-|xox[abp]-)[\w-]{16}",
        )
    ),
    re.IGNORECASE,
)
_FILE = re.compile(
    r"(?:^|/)(?:\.aws|\.ssh|\.kube|\.docker|\.gnupg)(?:/|$)|\.netrc$|\.git-credentials$|\.pem$"
    r"|(?:^|/)(?:\.env|id_(?:rsa|ecdsa|ed25519)|token|credentials(?:\.json)?)$"
)
_SHORTEST_RECOGNISED = 6


class Credentials:
    """Finds credentials in text, by their shape or as values of the same file's secret keys."""

    def __init__(self, root: Field) -> None:
        self._values = {text for text in _stated(root, False) if len(text) >= _SHORTEST_RECOGNISED}

    def are_in(self, text: str) -> bool:
        return bool(_IN_TEXT.search(text)) or any(value in text for value in self._values)


def is_secret_name(name: str) -> bool:
    return bool(_NAME.search(name))


def is_secret_file(path: str) -> bool:
    return bool(_FILE.search(path))


def _stated(field: Field, secret: bool) -> Iterator[str]:
    """The values of keys such as `git_pass`, which a command elsewhere may repeat."""
    if secret and isinstance(field.value, str):
        yield field.value
    for child in field.children():
        harmless = child.key.lower().endswith("region") or "/" in child.key
        yield from _stated(child, is_secret_name(child.key) and not harmless)
