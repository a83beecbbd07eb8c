"""Where this Muster was installed from, as a requirement that CI can install too."""

import json
from collections.abc import Mapping
from importlib import metadata
from typing import Any
from urllib.parse import urlsplit


def requirement_of(direct_url: Mapping[str, Any]) -> str | None:
    """From pip's `direct_url.json`. Never the bare name, which on PyPI is not this project."""
    parts = urlsplit(direct_url.get("url", ""))
    if not parts.scheme:
        return None
    if parts.scheme != "ssh":  # there the user is `git`, and anywhere else it may be a token
        parts = parts._replace(netloc=parts.netloc.rpartition("@")[2])
    url = parts.geturl()
    if vcs := direct_url.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if inside := direct_url.get("subdirectory"):
        url += f"#subdirectory={inside}"
    return f"muster @ {url}"


def installed_from() -> str | None:
    # In a checkout the first is the egg-info of the build, which has no such record.
    records = (each.read_text("direct_url.json") for each in metadata.distributions(name="muster"))
    return requirement_of(json.loads(next(filter(None, records), "{}")))
