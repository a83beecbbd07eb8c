"""The Python environments outside a workspace that setup installs into, which jobs share."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

LIST_SITES = "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep='\\n')"
_SITES = "lib*/python*/site-packages"


def candidates(texts: Iterable[str], listed: Iterable[str]) -> set[Path]:
    """The active Python's `site-packages`, and those of the environments that these texts name."""
    words = {
        word
        for text in texts
        for word in re.findall(r"(?:~|\$\{?HOME\}?|(?<![\w.}/]))/[\w./@+-]+", text)
    }
    paths = [Path(os.path.expanduser(os.path.expandvars(word))) for word in words]
    found = set(map(Path, listed))
    for folder in {each for path in paths for each in (path, *path.parents)}:
        with suppress(OSError):
            if (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists():
                found.update(folder.glob(_SITES))
    return {site.resolve() for site in found if os.path.isdir(site)}


def leads_to(site: Path, workspace: Path) -> bool:
    """Whether an editable install there points at that workspace."""
    for pattern in ("*.pth", "*.egg-link", "_*editable*.py", "*.dist-info/direct_url.json"):
        for file in site.glob(pattern):
            with suppress(OSError):
                text = file.read_bytes()
                if os.fsencode(workspace) in text and (
                    file.suffix != ".json" or b'"editable"' in text
                ):
                    return True
    return False


def installed_in(environment: str) -> list[str]:
    """The names that change when a package is installed or removed."""
    sites = Path(environment).glob(_SITES)
    return sorted(name for site in sites for name in os.listdir(site) if name != "__pycache__")


def packages_in(site: str) -> list[str]:
    """Each with its version, and with the project whose workspace it came from, if one did."""
    found = []
    for entry in (*Path(site).glob("*.dist-info"), *Path(site).glob("*.egg-link")):
        origin = None
        with suppress(OSError):
            file = entry / "direct_url.json" if entry.is_dir() else entry
            origin = re.search(r"/(\w+)/\d+/work\b", file.read_text(errors="replace"))
        found.append(f"{entry.name} {origin[1] if origin else ''}")
    return sorted(found)
