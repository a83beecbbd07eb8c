"""Muster's runner: find a cluster's nodes, and run commands and jobs across them."""

import lazy_loader

# Late, so that `--help` does not pay for asyncssh or pydantic.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
