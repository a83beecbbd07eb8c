"""A `pulumi-resource-aws` that forwards Pulumi's calls to the Terraform AWS provider.

pulumi-aws is built from that provider, so its validation, planning and API calls are the real
ones. The executable that Pulumi starts is only a shim: one warm server answers all its runs.
"""

import shlex
import sys
from pathlib import Path

from ..kept import Kept
from ..paths import ROOT


class Bridge:
    """Put `bin` first on PATH, and Pulumi uses the bridge in place of pulumi-aws's plugin."""

    def __init__(self, folder):
        self.bin = folder / "bin"
        self.bin.mkdir(parents=True)
        socket, log = folder / "socket", folder / "log"
        shim = [sys.executable, "-IS", Path(__file__).with_name("shim.py"), socket, log]
        plugin = self.bin / "pulumi-resource-aws"
        plugin.write_text(f"#!/bin/sh\nexec {shlex.join(map(str, shim))}\n")
        plugin.chmod(0o755)
        self._server = Kept([sys.executable, "-m", f"{__name__}.server", socket], log, cwd=ROOT)

    def close(self):
        self._server.kill()
