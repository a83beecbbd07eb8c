"""The wheel's layout. Only setuptools imports this.

`infra` and `runner` go inside `muster`, and a .pth file puts them on the path. At the top of
site-packages, pip would mix their files with those of a user's packages of the same names.
"""

import shutil
from pathlib import Path

from setuptools.command.build_py import build_py


class BuildPy(build_py):
    """The build step that moves `infra` and `runner` into `muster/_lib`."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        built = Path(self.build_lib)
        home = built / "muster" / "_lib"
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir()
        for name in ("infra", "runner"):
            (built / name).rename(home / name)
        (built / "muster.pth").write_text("muster/_lib\n")
