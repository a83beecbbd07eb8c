"""Lets a supervisor ask a rank's Python for its stack, with no change to the user's script.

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


def _run_the_shadowed_one() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


try:  # noqa: SIM105 (contextlib would slow every start)
    _listen()
except (OSError, RuntimeError):
    pass
_run_the_shadowed_one()
