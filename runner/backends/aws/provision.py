"""Working through zones, types and markets until every pool of an AWS stack is whole.

A pool that had its nodes before is anchored: it keeps them, and can only grow where it is. Any
other may move, and is left with all its nodes or none.
"""

import asyncio
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, cast

from infra.aws.account import Account
from infra.aws.prepare import prepare
from infra.aws.state import creation_id_in, live_instances, read_held, tags_of
from infra.model import costs
from infra.model.errors import BadInput, ClusterError, MusterError
from infra.model.names import Names
from infra.model.outputs import TAG_CLUSTER, TAG_POOL
from infra.model.pinned import Choice, steering_env
from infra.model.plan import Plan
from runner.backends.aws import autoscaling, cleanup, sizing
from runner.backends.aws.backend import AwsBackend
from runner.backends.aws.calls import call_aws, call_aws_shielded
from runner.backends.aws.capacity import poll_interval
from runner.backends.aws.fallback import FallbackSearch
from runner.concurrency import gather_or_cancel
from runner.domain.backend import Backend
from runner.pulumi_cli.config import StackSettings
from runner.pulumi_cli.operations import StackState
from runner.pulumi_cli.project import StackIsLocked, short_name
from runner.remote.drain import drain, undrain
from runner.text import join_names, plural

if TYPE_CHECKING:
    from runner.stack.up import Up


class AwsStack:
    def __init__(
        self, settings: StackSettings, project: str, stack: str, state: StackState | None
    ) -> None:
        self.config = settings.config
        self.account = Account.from_pulumi(settings.values)
        self._project, self._stack = project, short_name(stack)
        self._home = state.home if state else None
        self.creation_id: str | None = None
        if state:
            self.learn(state)

    def learn(self, state: StackState) -> None:
        self.creation_id = creation_id_in(state.deployment, self._project, self._stack)

    async def plan(self, steering: Mapping[str, Choice] | None = None) -> Plan:
        return await call_aws(self._plan, steering)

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


_PAUSE = 30.0
_EMPTIED_WITHIN = 1800.0


class Hunt:
    def __init__(self, up: "Up", aws: AwsStack, plan: Plan, wait: float | None) -> None:
        self._up, self._aws, self._plan, self._progress = up, aws, plan, up.progress
        self._until = None if wait is None else time.monotonic() + wait
        self._backend: AwsBackend | None = None
        self._search = FallbackSearch({})
        self._current = {name: pool.choice for name, pool in plan.pools.items()}
        self._anchored: dict[str, tuple[int, list[str]]] = {}
        """Pool → the size and the instances to go back to."""
        self._reasons: dict[tuple[str, Choice], str] = {}

    @property
    def group_names(self) -> list[str]:
        return [group.name for pool in self._plan.pools.values() for group in pool.groups]

    async def run(self, before: Backend | None) -> AwsBackend:
        self._backend = cast(AwsBackend | None, before)
        self._progress.note(costs.summary(self._plan))
        for warning in self._plan.warnings:
            self._progress.warn(warning)
        empty = await self._sort_pools()
        try:
            backend = await self._fill(empty)
            await self._grow_in_place(backend)
            await self._up.booted(backend)
        except StackIsLocked:
            if self._backend is not before:  # otherwise all that runs is the other Pulumi's
                await self._give_up()
            raise
        except BaseException:
            await self._give_up()
            raise
        return backend

    async def _sort_pools(self) -> set[str]:
        """Returns the pools that a plain `pulumi up` would leave without nodes."""
        account, creation_id, empty = self._aws.account, self._aws.creation_id, set()
        live, running = {}, []
        if creation_id:
            live = await call_aws(autoscaling.describe, account, creation_id)
            running = await call_aws(live_instances, account, {f"tag:{TAG_CLUSTER}": creation_id})
        for name, pool in self._plan.pools.items():
            had = [each["InstanceId"] for each in running if tags_of(each).get(TAG_POOL) == name]
            asked = sum(live[group.name].desired for group in pool.groups if group.name in live)
            wanted = self._aws.config.pools[name].nodes
            whole = len(had) >= min(asked or wanted, wanted)
            if not wanted or (had and (whole or await self._may_be_in_use(name))):
                self._anchored[name] = (max(asked, len(had)), had)
            elif creation_id and not (pool.groups and pool.nodes):
                empty.add(name)
        movable = self._plan.pools.keys() - self._anchored.keys()
        self._search = FallbackSearch(
            {name: self._plan.pools[name].choices for name in sorted(movable)}
        )
        return empty

    async def _may_be_in_use(self, pool: str) -> bool:
        if self._backend is None:  # with no outputs, its nodes cannot be asked
            return True
        async with self._up.client(self._backend) as client:
            drained = await drain(
                client, [n for n in await self._backend.nodes() if n.pool == pool]
            )
            await undrain(client, drained.idle)
        return bool(drained.busy or drained.silent)

    async def _fill(self, empty: set[str]) -> AwsBackend:
        while True:
            steering = await self._next_move(empty) if empty else {}
            old = await self._activity_ids()
            backend = await self._apply(steering)
            sizes, pools = await backend.sizes(), list(self._search.choices)
            reasons = await gather_or_cancel(
                backend.capacity.refusal(pool, sizes[pool], old, self._progress) for pool in pools
            )
            self._progress.waiting(None)
            empty = {pool for pool, reason in zip(pools, reasons, strict=True) if reason}
            for pool, reason in zip(pools, reasons, strict=True):
                if reason:
                    self._refuse(pool, self._current[pool], reason, sizing.is_quota(reason))
            if not empty:
                return await self._restore_minimums() or backend
            if self._until is not None and time.monotonic() >= self._until:
                raise self._no_capacity("--wait ran out")

    async def _apply(self, steering: dict[str, Choice]) -> AwsBackend:
        await self._up.pulumi_up(steering_env(steering))
        self._backend = backend = cast(AwsBackend, await self._up.open())
        self._aws.creation_id = backend.identity
        held = await call_aws(read_held, self._aws.account, Names(backend.identity))
        self._current = {name: pool.choice for name, pool in held.pools.items()}
        return backend

    async def _activity_ids(self) -> set[str]:
        backend = self._backend
        pools = [pool for pool in self._search.choices if backend and pool in backend.pools]
        return {each for p in pools if backend for each in await backend.capacity.activity_ids(p)}

    def _refuse(self, pool: str, choice: Choice, reason: str, in_every_zone: bool) -> None:
        self._progress.note(f"Pool '{pool}' cannot have {choice}: {reason}")
        self._reasons[pool, choice] = reason
        self._search.refuse(pool, choice, in_every_zone)

    async def _next_move(self, empty: set[str]) -> dict[str, Choice]:
        """Gives back what is to move, and returns a steering that the plan accepts."""
        while True:
            if (move := self._search.move(self._current, empty)) is None:
                left = 0 if self._until is None else self._until - time.monotonic()
                if left <= 0:
                    raise self._no_capacity("there is nothing more to try")
                empty = set(self._search.choices)
                await self._release(empty)
                self._progress.note(f"Nothing is left to try. Again in {min(left, _PAUSE):.0f}s.")
                await asyncio.sleep(min(left, _PAUSE))
                self._search.refused.clear()
                continue
            empty = set(move)
            await self._release(empty)
            await self._emptied(empty)
            try:
                planned = (await self._aws.plan(move)).pools
            except BadInput as error:
                blamed = error.message.removeprefix("pools.").replace(":", ".").partition(".")[0]
                if blamed not in move:
                    raise
                self._refuse(blamed, move[blamed], str(error), "quota" in error.message)
                continue
            for pool, choice in move.items():
                count, price = planned[pool].nodes, costs.dollars(planned[pool].hourly_usd)
                self._progress.note(f"Pool '{pool}': trying {count} x {choice}, {price}.")
            return move

    async def _release(self, pools: Iterable[str]) -> None:
        """Raises, after releasing the others, if a job has started in one of them."""
        if self._aws.creation_id is None:
            return
        in_use, where = [], (self._aws.account, self._aws.creation_id)
        for pool in sorted(pools):
            if self._backend and (jobs := await self._drain(self._backend, pool)):
                in_use += jobs
            elif count := await call_aws_shielded(cleanup.empty_pool, *where, pool):
                self._progress.note(f"Gave back {plural(count, 'node')} of pool '{pool}'.")
        if in_use:
            raise ClusterError(
                f"Nodes cannot be given back, as jobs have started on them: {join_names(in_use)}.",
                "Run `up` again when they have ended.",
            )

    async def _drain(self, backend: AwsBackend, pool: str) -> list[str]:
        async with self._up.client(backend) as client:
            drained = await drain(client, [n for n in await backend.nodes() if n.pool == pool])
            await undrain(client, drained.idle if drained.busy else [])
        return drained.jobs

    async def _emptied(self, pools: Collection[str]) -> None:
        started, where = time.monotonic(), (self._aws.account, self._aws.creation_id or "")
        for pool in pools:
            while not await call_aws(cleanup.is_empty, *where, pool):
                if (waited := time.monotonic() - started) > _EMPTIED_WITHIN:
                    raise ClusterError(f"The nodes of pool '{pool}' have not ended in 30 minutes.")
                self._progress.waiting(f"Waiting for the nodes of pool '{pool}' to end")
                await asyncio.sleep(poll_interval(waited))
                await call_aws_shielded(
                    cleanup.empty_pool, *where, pool
                )  # a launch may have been under way
        self._progress.waiting(None)

    async def _restore_minimums(self) -> AwsBackend | None:
        """Emptying a pool lowers its minimum behind Pulumi's back, and its state may have seen."""
        assert self._backend
        account, backend = self._aws.account, self._backend
        live = await call_aws(autoscaling.describe, account, backend.identity)
        lowered = {
            name: group.min_size
            for pool, planned in self._plan.pools.items()
            for group in planned.groups
            if (name := Names(backend.identity).group(pool, group.market)) in live
            and live[name].minimum < group.min_size
        }
        for name, minimum in lowered.items():
            await call_aws_shielded(autoscaling.set_minimum, account, name, minimum)
        return await self._apply({}) if lowered else None

    async def _grow_in_place(self, backend: AwsBackend) -> None:
        sizes = await backend.sizes()
        for name, pool in backend.output.pools.items():
            count = sizes[name] if pool.aws_scales_in else max(sizes[name], pool.nodes)
            left = None if self._until is None else self._until - time.monotonic()
            wait = left if left and left > _PAUSE else None
            await backend.capacity.acquire(name, count, self._progress, wait=wait)

    def _no_capacity(self, why: str) -> ClusterError:
        tried = [
            f"  {pool}: {choice}: {reason.partition('. ')[0].rstrip('.')}."
            for (pool, choice), reason in self._reasons.items()
        ]
        return ClusterError(
            "\n".join([f"AWS did not grant a whole cluster, and {why}.", *tried]),
            "`up --wait 2h` keeps trying. More `zones` or instance types, `market: spot-first`, "
            "a `reservation` or another region would give it more to try.",
        )

    async def _give_up(self) -> None:
        flags = f"--stack {self._up.stack}"
        try:
            if self._aws.creation_id is None:
                self._aws.learn(
                    await asyncio.to_thread(StackState.read, self._up.project, self._up.stack)
                )
            try:
                await self._release(self._search.choices)
            finally:
                for pool, (size, kept) in self._anchored.items():
                    if self._backend and pool in self._backend.pools:
                        await self._backend.capacity.shrink_to(pool, size, kept, self._progress)
        except MusterError as error:
            self._progress.warn(f"{error.message} Check what bills with `status {flags}`.")
        if self._aws.creation_id and not self._up.ephemeral:
            billed = self._plan.gateway or self._plan.network.nat_subnet
            extra = " Its gateway and NAT go on billing." if billed else ""
            self._progress.note(f"The rest of the stack stays until `down {flags}`.{extra}")
