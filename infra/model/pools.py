"""One pool's plan: the choice to apply, the sizes of its groups, and its price."""

from dataclasses import dataclass

from infra.model import costs, images
from infra.model.choices import PoolOptions, ranked
from infra.model.config import PoolConfig, StackConfig
from infra.model.errors import PoolRefused
from infra.model.facts import Facts
from infra.model.hardware import InstanceType, efa_count, interfaces
from infra.model.names import Names
from infra.model.outputs import Hardware
from infra.model.pinned import Choice, Image, PinnedPool
from infra.model.plan import GroupPlan, PoolPlan
from infra.model.quotas import QuotaName, QuotaTally, vcpu_quota
from infra.model.subnets import access_of


@dataclass(frozen=True)
class PoolPlanner:
    """Plans one pool. `override` is the choice that `up` is trying, if there is one."""

    name: str
    config: StackConfig
    facts: Facts
    names: Names
    options: PoolOptions
    override: Choice | None

    @property
    def pool(self) -> PoolConfig:
        return self.config.pools[self.name]

    @property
    def _placement_group(self) -> str | None:
        own = self.names.placement_group(self.name)
        return own if self.options.makes_placement_group else self.options.placement_group

    def plan(self, shared_zones: list[str], tally: QuotaTally) -> PoolPlan:
        pool, options, prices = self.pool, self.options, self.facts.prices
        every = ranked(options, shared_zones)
        affordable = [each for each in every if tally.fits(*self._vcpus_to_add(each))]
        choice = self._choose(every, affordable or every)
        self._check_against_live_nodes(choice)
        quota, vcpus = self._vcpus_to_add(choice)
        tally.take(quota, vcpus, f"pools.{self.name}", "Use fewer or smaller nodes", self.name)

        machine, subnets = self.facts.types[choice.instance_type], options.subnets[choice]
        image = images.pool_image(self.name, pool, options.machines, self.facts)
        layout = interfaces(machine, images.uses_efa(pool, machine))
        nodes = self._size(choice)
        price = costs.node_price(pool, choice, [subnet.zone for subnet in subnets], prices)
        user = self._ssh_user(image)
        # In a public subnet, an address is a node's only way out.
        in_public = len(layout) == 1 and all(subnet.public for subnet in subnets)
        return PoolPlan(
            instance_type=machine.name,
            image=image,
            disk=images.root_disk(self.name, pool.disk, image),
            interfaces=layout,
            subnets=subnets,
            public_ip=in_public or access_of(self.config, self.facts) == "public",
            ssh_user=user,
            nodes=nodes,
            min_nodes=pool.min_nodes,
            max_nodes=pool.maximum,
            provision=pool.provision,
            choice=choice,
            choices=affordable,
            accelerator=machine.accelerator,
            accelerators=machine.accelerators,
            hardware={each.name: self._hardware(each) for each in options.machines},
            placement_group=self._placement_group,
            makes_placement_group=options.makes_placement_group,
            groups=self._groups(choice),
            node_hourly_usd=price,
            hourly_usd=costs.times(nodes, price),
            full_hourly_usd=costs.times(pool.maximum, costs.node_ceiling(pool, every, prices)),
            pinned=PinnedPool(
                choice=choice,
                instance_types=pool.instance_type,
                image_key=images.image_key(pool, options.machines),
                image=image,
                ssh_user=user,
                placement_group=self._placement_group,
                fleet_request=self._fleet_request(),
                fleet_size=pool.nodes if pool.provision == "fleet" else 0,
            ),
        )

    def _choose(self, every: list[Choice], candidates: list[Choice]) -> Choice:
        if self.override:
            if self.override not in every:
                raise PoolRefused(
                    self.name,
                    f"pools.{self.name}: its config does not allow {self.override}.",
                    "Run `python -m runner up` again.",
                )
            return self.override
        pinned = self.facts.pinned.pools.get(self.name)
        if pinned is None:
            return candidates[0]
        if pinned.choice in every and pinned.instance_types == self.pool.instance_type:
            return pinned.choice
        # After an edit, stay as near as the new config allows to where the nodes are.
        was = pinned.choice
        return min(candidates, key=lambda new: (new.zone != was.zone, new.market != was.market))

    def _check_against_live_nodes(self, choice: Choice) -> None:
        live, where = self.facts.live.nodes_of(self.name), f"pools.{self.name}"
        pinned, reservation = self.facts.pinned.pools.get(self.name), self.options.reservation
        if self.pool.provision == "fleet" and live and pinned and pinned.fleet_request:
            if (size := pinned.fleet_size) != self.pool.nodes:
                raise PoolRefused(
                    self.name,
                    f"{where}.nodes: a fleet is fixed in size, and this one has {size}.",
                    "Put `nodes` back, or rename the pool to replace all of its nodes.",
                )
            if pinned.choice.market != choice.market:
                raise PoolRefused(
                    self.name,
                    f"{where}.market: its fleet is {pinned.choice.market}, and cannot change.",
                    "Undo the edit, or rename the pool to replace all of its nodes.",
                )
        if away := sorted({node.zone for node in live if choice.zone not in (None, node.zone)}):
            raise PoolRefused(
                self.name,
                f"{where}: it has nodes in {', '.join(away)}, so it cannot move to {choice.zone}.",
                "Scale it to 0 first, or keep to a type and zones that include where it is.",
            )
        if (
            live
            and pinned
            and (group := pinned.placement_group) not in (None, self._placement_group)
        ):
            raise PoolRefused(
                self.name,
                f"{where}.placement: its nodes are in '{group}', and cannot leave.",
                "Scale it to 0 first, or undo the edit.",
            )
        if reservation and self._size(choice) - len(live) > reservation.available:
            raise PoolRefused(
                self.name,
                f"{where}.reservation: {self.pool.reservation} has {reservation.available} free, "
                f"and the pool needs {self._size(choice) - len(live)} more.",
                "Lower `nodes`, or free the reservation.",
            )

    def _groups(self, choice: Choice) -> list[GroupPlan]:
        if self.pool.provision == "fleet":
            return []
        pool, groups = self.pool, []
        # With two groups the minimum is the runner's to keep: either may need to be empty.
        least = pool.min_nodes if len(self.options.markets) == 1 else 0
        for market in self.options.markets:
            name = self.names.group(self.name, market)
            live = self.facts.live.groups.get(name)
            size, resize = pool.nodes if market == choice.market else 0, True
            if live and live.applied_nodes == str(pool.nodes) and not self.override:
                size, resize = min(max(live.desired, least), pool.maximum), False
            groups.append(
                GroupPlan(
                    name=name,
                    market=market,
                    min_size=least,
                    max_size=pool.maximum,
                    size=size,
                    resize=resize,
                )
            )
        return groups

    def _size(self, choice: Choice) -> int:
        groups = self._groups(choice)
        return sum(group.size for group in groups) if groups else self.pool.nodes

    def _vcpus_to_add(self, choice: Choice) -> tuple[QuotaName | None, int]:
        """A reservation was counted when it was made, and so was a size that is not ours to set."""
        groups = self._groups(choice)
        if self.options.reservation or (groups and not any(group.resize for group in groups)):
            return None, 0
        live = self.facts.live.nodes_of(self.name)
        have = sum(node.market == choice.market for node in live)
        vcpus = (self._size(choice) - have) * self.facts.types[choice.instance_type].vcpus
        return vcpu_quota(choice.instance_type, choice.market), vcpus

    def _fleet_request(self) -> int:
        if self.pool.provision != "fleet":
            return 0
        pinned = self.facts.pinned.pools.get(self.name)
        last = pinned.fleet_request if pinned else 0
        return last if last and self.facts.live.nodes_of(self.name) else last + 1

    def _ssh_user(self, image: Image) -> str:
        """A pool has one user, so nodes of a new image get that of the nodes still running."""
        pinned = self.facts.pinned.pools.get(self.name)
        kept = pinned.ssh_user if pinned and self.facts.live.nodes_of(self.name) else None
        return self.config.ssh.user or kept or image.user

    def _hardware(self, machine: InstanceType) -> Hardware:
        return Hardware(
            cpus=machine.cores,
            vcpus=machine.vcpus,
            accelerator=machine.accelerator,
            accelerators=machine.accelerators,
            efa_interfaces=efa_count(interfaces(machine, images.uses_efa(self.pool, machine))),
        )
