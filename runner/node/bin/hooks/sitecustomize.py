"""Lets a supervisor ask for a rank's stack, and leads editable installs to the job's own code.

It is loaded by whichever Python the job uses, so it keeps to old syntax and never raises.
"""

import faulthandler
import importlib.machinery
import importlib.util
import os
import signal
import sys


def _listen() -> None:
    folder = os.environ.get("MUSTER_STACKS_DIR")
    if folder:
        name = os.environ.get("RANK", "0") + "." + str(os.getpid())
        descriptor = os.open(os.path.join(folder, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        # Ignored by default, so it is safe to send to a process that has no handler.
        faulthandler.register(signal.SIGURG, descriptor, all_threads=True)


def _in_job(path: str) -> str:
    """The job's own copy of a path in setup's folder, beside which files are shared and kept."""
    _, found, rest = path.partition(os.environ["MUSTER_SETUP_FOLDER"])
    own = os.environ["MUSTER_WORK_DIR"] + rest
    is_code = found and rest[:1] in ("", "/") and "site-packages" not in rest
    return own if is_code and os.path.exists(own) else path


class _EditableFinder:
    """Wraps the finder by which setuptools and others lead to a project's source."""

    def __init__(self, finder: "importlib.abc.MetaPathFinder") -> None:
        self._finder = finder

    def __getattr__(self, name: str) -> object:
        return getattr(self._finder, name)

    def find_spec(self, name: str, path: None = None, target: None = None) -> object:
        spec = self._finder.find_spec(name, path, target)
        if not spec or not spec.origin or _in_job(spec.origin) == spec.origin:
            return spec
        return importlib.util.spec_from_file_location(name, _in_job(spec.origin))


def _use_own_code() -> None:
    if "MUSTER_SETUP_FOLDER" in os.environ:
        sys.path[:] = map(_in_job, sys.path)
        for place, finder in enumerate(sys.meta_path):
            if "editable" in getattr(finder, "__module__", ""):
                sys.meta_path[place] = _EditableFinder(finder)  # type: ignore[arg-type,call-overload]


def _run_the_shadowed_one() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


try:
    _use_own_code()
    _listen()
except (OSError, RuntimeError, KeyError):
    pass
_run_the_shadowed_one()
