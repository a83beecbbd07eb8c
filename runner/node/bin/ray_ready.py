"""The wait for a Ray cluster: `ray_ready.py NODES COMMAND...` runs the command once all are up."""

import importlib
import os
import sys
import time

JOIN_TIMEOUT = 300


def main(expected: int, command: list[str]) -> None:
    sys.path.pop(0)  # our own modules must not shadow what Ray imports
    ray = importlib.import_module("ray")
    give_up = time.monotonic() + JOIN_TIMEOUT
    alive = 0
    while alive < expected:
        if time.monotonic() > give_up:
            sys.exit(f"Only {alive} of {expected} Ray nodes joined within {JOIN_TIMEOUT} s.")
        try:
            ray.init(logging_level="ERROR", log_to_driver=False, ignore_reinit_error=True)
            alive = sum(node["Alive"] for node in ray.nodes())
        except (ConnectionError, RuntimeError):
            ray.shutdown()
        time.sleep(0.2)
    ray.shutdown()
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
