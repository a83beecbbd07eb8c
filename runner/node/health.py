"""The measurements behind `doctor`. Judging them is the runner's job."""

from __future__ import annotations

import json
import platform
import resource
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from . import facts
from .environment import AUTOMATIC_ACTIVATION
from .paths import NodeDir

_PACKAGE_VERSIONS = """
import importlib.metadata as m, json, platform
names = ("torch", "jax", "tensorflow", "deepspeed", "ray", "mpi4py")
found = {d.name.lower(): d.version for d in m.distributions() if (d.name or "").lower() in names}
print(json.dumps({"python": platform.python_version(), **found}))
"""
_listeners: list[socket.socket] = []


def listen() -> int:
    """A port that accepts connections, and says nothing, for as long as this agent lives."""
    _listeners.append(socket.create_server(("", 0), backlog=1024))
    return int(_listeners[-1].getsockname()[1])


def examine(node: NodeDir, peers: dict[str, list[Any]], activate: str) -> dict[str, Any]:
    def activated(*argv: str) -> str:
        script = f'{AUTOMATIC_ACTIVATION}\n{{ eval "$1"; }} >&2; shift; exec "$@"'
        return facts.output_of(["bash", "--norc", "-c", script, "muster", activate, *argv]).strip()

    def reach(name: str) -> str | None:
        try:
            socket.create_connection((peers[name][0], peers[name][1]), timeout=4).close()
        except OSError as error:
            return error.strerror or "timed out"
        return None

    with ThreadPoolExecutor(32) as pool:
        unreachable = {name: why for name, why in zip(peers, pool.map(reach, peers)) if why}
    node.root.mkdir(parents=True, exist_ok=True)
    space = shutil.disk_usage(node.root)
    memlock = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    driver = activated("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    versions = {
        **json.loads(activated("python3", "-c", _PACKAGE_VERSIONS) or "{}"),
        "kernel": platform.release(),
        "NVIDIA driver": driver.partition("\n")[0],
        "MPI": activated("mpirun", "--version").partition("\n")[0],
    }
    return {
        "unreachable": unreachable,
        "disk_free": space.free,
        "disk_total": space.total,
        "gpus": facts.gpus(),
        "efa_devices": len(facts.devices("infiniband/uverbs*")),
        "efa_provider": "provider: efa" in activated("fi_info", "-p", "efa"),
        "memlock": None if memlock == resource.RLIM_INFINITY else memlock,
        "versions": {name: version for name, version in versions.items() if version},
    }
