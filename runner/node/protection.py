"""Keeps Auto Scaling from choosing a node that has a job, or the only copy of a job's results."""

from __future__ import annotations

import time

from . import claims, disk
from .paths import NodeDir
from .protocol import Task

_CONFIRM_AFTER = 90.0
"""A runner that lowers a group protects its idle nodes for up to a minute, and then clears that."""


def update(task: Task, node: NodeDir) -> bool:
    """Tells AWS whether the node is in use now. Returns False if it could not be told."""
    if task["aws"] and (group := task["aws"]["protect_in_group"]):
        from . import aws

        try:
            with disk.locked(node.claims / "protection-lock"):  # so that the last word is true
                found = claims.occupancy(node)
                in_use = found["unsent"] or any(not held["lease_until"] for held in found["claims"])
                aws.protect(task["aws"]["region"], group, task["aws"]["instance_id"], bool(in_use))
        except OSError:
            return False
    return True


def insist(task: Task, node: NodeDir) -> None:
    """For a thread of its own. AWS refuses an instance that is not yet in service."""
    for rest in (_CONFIRM_AFTER, 0):
        pause = 0.5
        while not update(task, node):
            time.sleep(pause := min(2 * pause, 60))
        time.sleep(rest)
