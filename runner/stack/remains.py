"""What a stack has in AWS beyond Pulumi's reach: finding it, and removing it."""

import asyncio
import time
from collections.abc import Collection, Mapping
from typing import Any

from infra.aws.state import creation_id_in
from infra.model.names import identity_path
from runner.cluster.aws import inventory, sweeping
from runner.cluster.aws.account import Account, ask, change
from runner.cluster.aws.inventory import Resource
from runner.progress import Progress, named
from runner.stack.engine import State
from runner.stack.pulumi_cli import short_name

_GONE_WITHIN = 2400.0
_BLOCKED_ROUNDS = 8
# These come and go with groups and jobs, so Pulumi never has them.
_NEVER_RECORDED = ("instance", "volume", "network-interface", "parameter")
# Any other kind is Pulumi's name for its type, with hyphens.
_PULUMI_TYPES = {"auto-scaling-group": "group", "elastic-ip": "eip"}


class Remains:
    def __init__(
        self, project: str, stack: str, state: State, values: Mapping[str, Any], progress: Progress
    ) -> None:
        # In another account or region everything would seem to be gone already.
        region, expected = state.home or (values.get("aws:region"), None)
        applied = (state.cluster or {}).get("aws") or {}
        profile = applied.get("profile") or values.get("aws:profile")
        self._account = Account(region, profile, expected)
        self._names, self._progress = (project, short_name(stack)), progress
        self._creation_id = creation_id_in(state.deployment, *self._names)
        self.swept: list[Resource] = []
        self.left: dict[Resource, str] = {}
        """With AWS's reasons."""

    @property
    def is_stuck(self) -> bool:
        """Pulumi would only wait on what AWS has refused to us."""
        return bool(self.left)

    async def unrecorded(self, state: State) -> list[Resource]:
        if self._creation_id is None:
            return []
        kinds = [kind for kind in sweeping.KINDS if kind not in _NEVER_RECORDED]
        found = await ask(inventory.find, self._account, self._creation_id, kinds)
        # An id alone says too little: a role and its instance profile, for one, share theirs.
        recorded = {(r["type"].rpartition(":")[2].lower(), r.get("id")) for r in state.resources}
        return [
            each
            for each in found
            if (_PULUMI_TYPES.get(each.kind, each.kind.replace("-", "")), each.id) not in recorded
        ]

    async def sweep(self, state: State) -> None:
        """Removes all but the identity, by which a later `down` would find the rest."""
        if self._creation_id:
            self.swept += await self.unrecorded(state)
            self.left = await self._remove_cluster(self._creation_id)

    async def finish(self) -> None:
        """Also takes what an earlier stack of this name left after a plain `pulumi destroy`."""
        if self.is_stuck:
            return
        orphans = await ask(inventory.orphaned_clusters, self._account, *self._names)
        for creation_id in dict.fromkeys(filter(None, [self._creation_id, *orphans])):
            if found := await ask(inventory.find, self._account, creation_id):
                self.swept += [each for each in found if each.kind != "parameter"]
                self.left |= await self._remove_cluster(creation_id)
        if self._creation_id and not self.left:
            # It is still there if `up` was killed while making it.
            identity = Resource("parameter", f"{identity_path(*self._names)}/{self._creation_id}")
            refusals = await change(sweeping.delete, self._account, [identity])
            self.left |= {resource: str(error) for resource, error in refusals.items()}
        self.swept = [each for each in dict.fromkeys(self.swept) if each not in self.left]

    async def _remove_cluster(self, creation_id: str) -> dict[Resource, str]:
        """The deadline stays armed for as long as a machine is left."""
        if left := await self._remove(creation_id, sweeping.MACHINES):
            rest = await ask(inventory.find, self._account, creation_id)
            return dict.fromkeys(rest, "kept while machines remain") | left
        return await self._remove(creation_id, None)

    async def _remove(self, creation_id: str, kinds: Collection[str] | None) -> dict[Resource, str]:
        started, blocked, pause = time.monotonic(), 0, 0.25
        try:
            while found := await ask(inventory.find, self._account, creation_id, kinds):
                self._progress.waiting(f"Removing {named(list(map(str, found)), 3)}")
                refusals = await change(sweeping.delete, self._account, found)
                blocked = blocked + 1 if len(refusals) == len(found) else 0
                hopeless = blocked and not any(map(sweeping.may_pass, refusals.values()))
                late = time.monotonic() - started > _GONE_WITHIN
                if hopeless or late or blocked > _BLOCKED_ROUNDS:
                    # A refusal may also mean that the thing has just gone.
                    found = await ask(inventory.find, self._account, creation_id, kinds)
                    return {each: str(refusals.get(each, "still being deleted")) for each in found}
                await asyncio.sleep(pause)
                pause = min(pause * 2, 15)
        finally:
            self._progress.waiting(None)
        return {}
