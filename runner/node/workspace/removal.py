"""Removing all of a job from a node: its files, and its code unless another job has that."""

from __future__ import annotations

from contextlib import suppress

from .. import claims, disk
from ..paths import NodeDir, instance_storage
from . import job_folder, snapshot, workspaces


def remove_job(node: NodeDir, job_id: str, root_template: str) -> None:
    root, own = job_folder.root_of(root_template), _snapshots(node, job_id)
    job_folder.remove_unused(root, job_id)
    disk.remove_tree(node.jobs / job_id)
    claims.note_unsent(node, job_id, False)
    # One that is about to start has not yet said which code it needs.
    if any(claim["lease_until"] for claim in claims.occupancy(node)["claims"]):
        return
    for snapshot_id in own - _snapshots(node, "*"):
        snapshot.forget(node, snapshot_id)
        for place in (node.setups, root / ".workspaces"):
            workspaces.drop_code(place, snapshot_id)
        storage = instance_storage()
        for spare in (node.spare, *([storage / ".disk" / "spare"] if storage else [])):
            with suppress(OSError):  # renamed first, so that no job takes half of it
                disk.remove_tree(spare.rename(spare.with_name(f"{disk.ASIDE}{job_id}")))


def _snapshots(node: NodeDir, job_id: str) -> set[str]:
    found = set()
    for start in node.jobs.glob(f"{job_id}/attempt-*/start.json"):
        with suppress(ValueError, TypeError):
            found.add(disk.read_json(start)["task"]["snapshot"])
    return found
