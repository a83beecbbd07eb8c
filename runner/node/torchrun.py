"""`torchrun.py OPTIONS...`: the node's own torchrun, started sooner.

Importing torch makes many objects and no garbage, so the collector waits until that is done.
"""

import gc
import importlib
import runpy
import sys

if __name__ == "__main__":
    sys.path.pop(0)  # our own modules must not shadow what torch imports
    gc.disable()
    try:
        importlib.import_module("torch.distributed.launcher")
    except ModuleNotFoundError as error:
        sys.exit(f"{sys.executable} cannot run torchrun: {error}")
    gc.freeze()
    gc.enable()
    runpy.run_module("torch.distributed.run", run_name="__main__", alter_sys=True)
