"""Makes a plan from a config, for `python -m runner plan` and for `pulumi up` alike."""

from collections.abc import Mapping

from infra.aws import published
from infra.aws.account import Account, explained
from infra.aws.lookups import look_up
from infra.aws.user_data import check_size
from infra.model.config import StackConfig
from infra.model.names import Names, new_creation_id
from infra.model.pinned import Choice
from infra.model.plan import Plan
from infra.model.planner import make_plan


def prepare(
    account: Account,
    config: StackConfig,
    project: str,
    stack: str,
    creation_id: str | None = None,
    overrides: Mapping[str, Choice] | None = None,
) -> Plan:
    """Plans the next `pulumi up`, or raises a `MusterError`. It writes nothing to AWS.

    `creation_id` is None for a stack that is not up, and the plan then carries a new one.
    """
    with explained():
        facts = look_up(account, config, Names(creation_id) if creation_id else None)
    plan = make_plan(config, facts, project, stack, creation_id or new_creation_id(), overrides)
    check_size(config, plan)
    published.check_size(config, plan, account.profile)
    return plan
