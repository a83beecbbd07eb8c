"""An AWS stack by its config and its state, whether or not it has outputs yet."""

from collections.abc import Iterator, Mapping

from infra.aws.account import Account
from infra.aws.prepare import prepare
from infra.aws.state import creation_id_in
from infra.model import costs
from infra.model.errors import BadInput
from infra.model.pinned import Choice
from infra.model.plan import Plan
from runner.cluster.aws.account import ask
from runner.stack.engine import State
from runner.stack.pulumi_cli import short_name
from runner.stack.settings import Settings


class AwsStack:
    def __init__(self, settings: Settings, project: str, stack: str, state: State | None) -> None:
        self.config = settings.config
        self.account = Account.from_pulumi(settings.values)
        self._project, self._stack = project, short_name(stack)
        self._home = state.home if state else None
        self.creation_id: str | None = None
        if state:
            self.learn(state)

    def learn(self, state: State) -> None:
        self.creation_id = creation_id_in(state.deployment, self._project, self._stack)

    async def plan(self, steering: Mapping[str, Choice] | None = None) -> Plan:
        return await ask(self._plan, steering)

    def _plan(self, steering: Mapping[str, Choice] | None) -> Plan:
        here = (self.account.region, self.account.id)
        if self._home and self._home != here:
            raise BadInput(
                "Stack '{}' is in {} of account {}, and its settings now lead to {} of {}.".format(
                    self._stack, *self._home, *here
                ),
                "Put `aws:region` and your profile back. To move it, run `down` first.",
            )
        names = (self._project, self._stack, self.creation_id)
        plan = prepare(self.account, self.config, *names, steering)
        return plan.model_copy(update={"warnings": [*plan.warnings, *self._regrowth(plan)]})

    def _regrowth(self, plan: Plan) -> Iterator[str]:
        """The one thing that `up` pays for beyond the plan."""
        for name, pool in plan.pools.items():
            wanted = self.config.pools[name]
            if pool.nodes < wanted.nodes and not (wanted.scale_on_cpu and pool.nodes):
                price = costs.dollars(costs.times(wanted.nodes, pool.node_hourly_usd))
                yield (
                    f"pools.{name}: it is down to {pool.nodes}, where `pulumi up` leaves it. "
                    f"Muster's `up` brings it back to {wanted.nodes}, for {price}."
                )
