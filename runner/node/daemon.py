"""`daemon.py ACTION NODE_DIR JOB ATTEMPT`: becomes the attempt's guardian."""

import importlib
import os
import sys

if __name__ == "__main__":
    parent, package = os.path.split(os.path.dirname(os.path.abspath(__file__)))
    sys.path.insert(0, parent)
    importlib.import_module(f"{package}.guardian").main(*sys.argv[1:])
