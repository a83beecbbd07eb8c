"""Polling, so that no test sleeps and hopes."""

import time


def wait_for(condition, what="the condition", timeout=60.0):
    """Return the first true value of `condition()`, or fail naming `what`."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)
    return value
