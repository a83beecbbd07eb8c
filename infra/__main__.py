"""Pulumi's entry point."""

import sys
from pathlib import Path

# Pulumi runs this from inside infra/, where `infra` itself cannot be imported.
sys.path.insert(0, str(Path(__file__).absolute().parent.parent))

from infra.program import run

run()
