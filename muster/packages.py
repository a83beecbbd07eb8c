"""Makes `infra` and `runner` mean Muster's own, whatever else on `sys.path` has those names."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

NAMES = ("infra", "runner")
_HERE = Path(__file__).resolve().parent
# A wheel keeps them inside this package, and a checkout beside it.
HOME = _HERE / "_lib" if (_HERE / "_lib").is_dir() else _HERE.parent


class _OursFirst:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(HOME)]) if name in NAMES else None


def claim() -> None:
    for name in NAMES:
        if (module := sys.modules.get(name)) is None:
            continue
        file = getattr(module, "__file__", None)
        if file is None or Path(file).resolve().parent != HOME / name:
            raise ImportError(
                f"This process has imported your own `{name}` ({file or 'a folder'}), and Muster "
                "needs that name. Rename yours, or run the `muster` command from this process."
            )
    if _OursFirst not in sys.meta_path:
        sys.meta_path.insert(0, _OursFirst)
