"""The dynamic provider of an installed Muster's local stacks.

Pulumi's state refers to `muster.provider.LocalNodesProvider`, and imports it in a process of its
own. If it moved or were renamed, existing stacks could not be destroyed.
"""

from muster.packages import claim

claim()

from infra.local import provider


class LocalNodesProvider(provider.LocalNodesProvider):
    """The same provider, under an import path that a user's own `infra` cannot hide."""
