"""Muster's runner: find a cluster's nodes, and run commands and jobs across them."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from infra.model.errors import BadInput as BadInput
    from infra.model.errors import ClusterError as ClusterError
    from infra.model.errors import MusterError as MusterError
    from runner.backends.aws.access import Allowed as Allowed
    from runner.cluster.api import AsyncCluster as AsyncCluster
    from runner.cluster.api import Cluster as Cluster
    from runner.cluster.queueing import QueueState as QueueState
    from runner.doctor.report import Finding as Finding
    from runner.doctor.report import Report as Report
    from runner.domain.job import Job as Job
    from runner.domain.node import Node as Node
    from runner.domain.records import Failure as Failure
    from runner.domain.records import JobInfo as JobInfo
    from runner.domain.records import Outcome as Outcome
    from runner.domain.status import PoolStatus as PoolStatus
    from runner.domain.status import Status as Status
    from runner.formats.importing import import_file as import_file
    from runner.formats.stack_file import Imported as Imported
    from runner.jobs.handle import AsyncJobHandle as AsyncJobHandle
    from runner.jobs.handle import JobHandle as JobHandle
    from runner.output import LabelledOutput as LabelledOutput
    from runner.progress import Progress as Progress
    from runner.remote.command import Result as Result
    from runner.remote.copy import Copied as Copied
    from runner.remote.forward import Forward as Forward
    from runner.spec.devices import Bandwidth as Bandwidth
    from runner.spec.devices import Connectivity as Connectivity
    from runner.spec.devices import DeviceSpec as DeviceSpec
    from runner.spec.devices import DeviceType as DeviceType
    from runner.spec.devices import SSHConfig as SSHConfig
    from runner.spec.resource_spec import ResourceSpec as ResourceSpec
    from runner.stack.down import Teardown as Teardown
    from runner.stack.scale import Scaled as Scaled

# Loaded on first use, so that `--help` does not pay for asyncssh or pydantic.
_EXPORTS = {
    "infra.model.errors": ("BadInput", "ClusterError", "MusterError"),
    "runner.cluster.api": ("AsyncCluster", "Cluster"),
    "runner.domain.node": ("Node",),
    "runner.cluster.queueing": ("QueueState",),
    "runner.doctor.report": ("Finding", "Report"),
    "runner.formats.importing": ("import_file",),
    "runner.formats.stack_file": ("Imported",),
    "runner.domain.job": ("Job",),
    "runner.jobs.handle": ("AsyncJobHandle", "JobHandle"),
    "runner.domain.records": ("Failure", "JobInfo", "Outcome"),
    "runner.output": ("LabelledOutput",),
    "runner.progress": ("Progress",),
    "runner.remote.command": ("Result",),
    "runner.remote.copy": ("Copied",),
    "runner.remote.forward": ("Forward",),
    "runner.spec.devices": ("Bandwidth", "Connectivity", "DeviceSpec", "DeviceType", "SSHConfig"),
    "runner.spec.resource_spec": ("ResourceSpec",),
    "runner.backends.aws.access": ("Allowed",),
    "runner.stack.scale": ("Scaled",),
    "runner.domain.status": ("PoolStatus", "Status"),
    "runner.stack.down": ("Teardown",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
