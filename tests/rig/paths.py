"""Where the repository and its tools are."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
VENV = Path(sys.prefix)
TOOLS = ROOT / ".tools"
CACHE = ROOT / "build" / "rig"

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
NODE_PATH = f"{VENV / 'bin'}:{TOOLS / 'bin'}:{SYSTEM_PATH}"


def caller_path():
    return f"{VENV / 'bin'}:{TOOLS / 'bin'}:{os.environ.get('PATH', '')}:{SYSTEM_PATH}"


def terraform_provider():
    """The Terraform AWS provider's binary, or None where it is not installed."""
    found = (TOOLS / "terraform").glob("**/terraform-provider-aws*")
    return max((p for p in found if p.is_file() and os.access(p, os.X_OK)), default=None)
