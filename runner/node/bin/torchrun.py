"""The node's own torchrun, started sooner and ended in good order: `torchrun.py OPTIONS...`."""

import gc
import importlib
import os
import runpy
import sys
import time
from typing import Any


def import_torch() -> None:
    """It makes many objects and no garbage, so the collector waits until that is done."""
    gc.disable()
    try:
        importlib.import_module("torch.distributed.launcher")
    except ModuleNotFoundError as error:
        sys.exit(f"{sys.executable} cannot run torchrun: {error}")
    gc.freeze()
    gc.enable()


def leave_last() -> None:
    """The first node hosts the exit barrier. If it goes at once, the last to arrive logs errors."""
    store: Any = importlib.import_module("torch.distributed.elastic.utils.store")
    barrier = store.barrier

    def lingering(*arguments: Any, **keywords: Any) -> None:
        barrier(*arguments, **keywords)
        time.sleep(0.3)

    store.barrier = lingering


if __name__ == "__main__":
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]  # ours must shadow no module
    import_torch()
    if "--node-rank=0" in sys.argv and "--nnodes=1" not in sys.argv:
        leave_last()
    runpy.run_module("torch.distributed.run", run_name="__main__", alter_sys=True)
