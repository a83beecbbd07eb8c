"""The errors that the library raises, and those by which backends say why nodes cannot be had."""

from infra.model.errors import BadInput as BadInput
from infra.model.errors import ClusterError as ClusterError
from infra.model.errors import MusterError as MusterError


class NodeNotReady(ClusterError):
    """A node cannot be reached, for a reason that may pass while it boots."""


class NoCapacity(ClusterError):
    """The nodes were asked for, and not granted."""
