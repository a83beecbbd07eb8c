"""Telling credentials and Git LFS pointers from code, by name or by content. Pure."""

import re
from typing import Literal

Kind = Literal["", "key", "pointer"]

LARGEST_POINTER = 1024
LARGEST_KEY = 64 << 10
_CREDENTIAL = re.compile(
    r"\.env(?!.*[._-](example|sample|template|tmpl|dist)(\.\w+)?$).*"
    r"|\.aws|\.ssh|[._]netrc|\.git-credentials|\.pypirc"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_sk)?|.*\.(p12|pfx|ppk)",
    re.S,
)
_POINTER = re.compile(
    rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\r?\n(ext-.*\n)*oid sha256:\w{64}\r?\n"
)
# Source code that merely holds a key begins in none of these ways.
_KEY_FILE = re.compile(rb"(\xef\xbb\xbf)?\s*(-----BEGIN |Bag Attributes|Certificate:)")
_KEY = re.compile(rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY( BLOCK)?-----")
_SERVICE_ACCOUNT = re.compile(rb'\s*\{[^{]*"private_key": *"-----BEGIN ')


def is_credential(name: str) -> bool:
    """Templates such as `.env.example` are not, since scripts copy them and they hold no value."""
    return bool(_CREDENTIAL.fullmatch(name))


def kind_of(content: bytes) -> Kind:
    if len(content) <= LARGEST_POINTER and _POINTER.match(content):
        return "pointer"
    if (_KEY_FILE.match(content) and _KEY.search(content)) or _SERVICE_ACCOUNT.match(content):
        return "key"
    return ""
