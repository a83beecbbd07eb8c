"""Finding AWS resources that have this project's tags and no stack behind them. It only reads."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from infra.model.names import identity_path
from infra.model.outputs import TAG_CLUSTER, TAG_PROJECT, TAG_STACK

# A cluster that has anything left that bills, or that counts against a small quota, has one.
_TELLING_KINDS = (
    "auto-scaling-group",
    "instance",
    "nat-gateway",
    "elastic-ip",
    "volume",
    "launch-template",
    "key-pair",
    "security-group",
    "vpc",
)


@dataclass(frozen=True)
class Orphan:
    """The resources that AWS has of a stack that Pulumi does not know."""

    stack: str
    region: str
    resources: list[str]
    may_be_elsewhere: bool
    """It was never destroyed, so its state was either lost or is in another Pulumi backend."""


def find(project: str, region: str, profile: str | None, live: Collection[str]) -> list[Orphan]:
    """Finds a region's orphans. `live` names the stacks that Pulumi holds resources for."""
    from infra.aws.account import Account, explained
    from infra.aws.state import read_parameter, tags_of
    from runner.backends.aws import inventory

    with explained(), ThreadPoolExecutor(8) as threads:
        account, ours = Account.signed_in(region, profile), {TAG_PROJECT: project}
        found = threads.map(lambda kind: inventory.tagged(account, kind, ours), _TELLING_KINDS)
        tags = [tags_of(each) for described in found for each in described.values()]
        clusters = {
            (t[TAG_STACK], t[TAG_CLUSTER]) for t in tags if {TAG_STACK, TAG_CLUSTER} <= t.keys()
        }
        return [
            Orphan(
                stack,
                region,
                [str(each) for each in inventory.find(account, creation_id)],
                bool(read_parameter(account, f"{identity_path(project, stack)}/{creation_id}")),
            )
            for stack, creation_id in sorted(clusters)
            if stack not in live
        ]
