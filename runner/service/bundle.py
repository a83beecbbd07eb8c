"""The archive sent to the controller's host: Muster's code, and its libraries' versions."""

import hashlib
import io
import tarfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

LIBRARIES = (
    "asyncssh",
    "boto3",
    "charset-normalizer",
    "click",
    "cryptography",
    "lazy-loader",
    "pathspec",
    "pydantic",
    "PyYAML",
    "rich",
)
"""Muster's dependencies, without those that only make stacks."""

_ROOT = Path(__file__).parents[2]
_SUFFIXES = (".py", ".pyi", ".sh", ".json", ".tmpl")


@dataclass(frozen=True)
class Bundle:
    """A gzipped tar of the controller's code, with its version."""

    version: str
    """Changes only when the content does."""
    archive: bytes


def files(root: Path = _ROOT) -> dict[str, bytes]:
    """The files to send. Only folders with Python code count, which skips caches and venvs."""
    pins = "".join(f"{name}=={metadata.version(name)}\n" for name in LIBRARIES)
    found = {"requirements.txt": pins.encode()}
    folders = [root / "infra", root / "runner"]
    while folders:
        for path in folders.pop().iterdir():
            if path.name.startswith("."):
                continue
            if path.is_dir() and any(path.glob("*.py")):
                folders.append(path)
            elif path.is_file() and path.suffix in _SUFFIXES:
                found[path.relative_to(root).as_posix()] = path.read_bytes()
    return found


def pack(contents: dict[str, bytes]) -> Bundle:
    digest, packed = hashlib.sha256(), io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, data in sorted(contents.items()):
            digest.update(f"{name}\0{len(data)}\0".encode() + data)
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return Bundle(digest.hexdigest()[:16], packed.getvalue())
