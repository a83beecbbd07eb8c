"""Lists the types, markets and zones that a pool could use, or says why there are none."""

from dataclasses import dataclass

from infra.model.config import PoolConfig, StackConfig
from infra.model.errors import BadInput, PoolRefused, suggest
from infra.model.facts import Facts, Reservation
from infra.model.hardware import InstanceType
from infra.model.images import uses_efa
from infra.model.pinned import Choice, Purchase
from infra.model.plan import SubnetPlan
from infra.model.subnets import pool_subnets


@dataclass(frozen=True)
class PoolOptions:
    """Everything that a pool's config allows in this account and region."""

    machines: list[InstanceType]
    markets: list[Purchase]
    subnets: dict[Choice, list[SubnetPlan]]
    """Every choice, best first, with the subnets that it would use."""
    placement_group: str | None
    """One that exists."""
    makes_placement_group: bool
    reservation: Reservation | None

    @property
    def zones(self) -> list[str]:
        return list(dict.fromkeys(s.zone for subnets in self.subnets.values() for s in subnets))


def machines_of(name: str, pool: PoolConfig, facts: Facts) -> list[InstanceType]:
    where = f"pools.{name}.instance_type"
    for wanted in pool.instance_type:
        if wanted.startswith("ml."):
            plain = wanted.removeprefix("ml.")
            absent = "" if plain in facts.types else f", but {facts.region} does not offer it"
            raise PoolRefused(
                name,
                f"{where}: '{wanted}' is SageMaker's name, not EC2's.",
                f"EC2 calls it '{plain}'{absent}.",
            )
        if wanted not in facts.types:
            raise PoolRefused(
                name,
                f"{where}: there is no instance type '{wanted}' in {facts.region}.",
                suggest(wanted, facts.similar_types) or "Check the name, or try another region.",
            )
    machines = [facts.types[wanted] for wanted in pool.instance_type]
    kinds = {machine.accelerator for machine in machines}
    if len({machine.architecture for machine in machines}) > 1 or {"nvidia", "neuron"} <= kinds:
        raise PoolRefused(
            name,
            f"{where}: no one image suits all of {', '.join(pool.instance_type)}.",
            "Put x86 and Arm types, or NVIDIA and Neuron types, in separate pools.",
        )
    for machine in machines:
        if pool.efa == "true" and not machine.max_efa:
            raise PoolRefused(
                name,
                f"pools.{name}.efa: {machine.name} has no EFA.",
                "Use a type that has, such as g6.8xlarge, or set `efa: auto`.",
            )
    return machines


def _reservation(name: str, pool: PoolConfig, facts: Facts) -> Reservation | None:
    if not pool.reservation:
        return None
    where = f"pools.{name}.reservation: {pool.reservation}"
    found = facts.reservations.get(pool.reservation)
    if found is None:
        raise PoolRefused(
            name, f"{where} does not exist in {facts.region}.", "Check the id and region."
        )
    if pool.instance_type != [found.instance_type]:
        raise PoolRefused(
            name,
            f"{where} is for {found.instance_type}.",
            f"Set `instance_type: {found.instance_type}`.",
        )
    if found.state != "active" and pool.nodes:
        raise PoolRefused(
            name,
            f"{where} is {found.state}, not active.",
            "Create the pool with `nodes: 0` and scale it once it is active, or use another.",
        )
    return found


def _placement(
    name: str, pool: PoolConfig, machines: list[InstanceType], facts: Facts
) -> tuple[str | None, bool]:
    """An existing group's name, or whether to make one."""
    where, reservation = f"pools.{name}.placement", facts.reservations.get(pool.reservation or "")
    if reservation and reservation.placement_group:
        if pool.placement not in ("auto", reservation.placement_group):
            raise PoolRefused(
                name,
                f"{where}: the reservation is in placement group '{reservation.placement_group}'.",
                "Leave `placement` out.",
            )
        return reservation.placement_group, False
    if pool.placement == "false":
        return None, False
    unsupported = [machine.name for machine in machines if not machine.cluster_placement]
    if pool.placement == "auto":
        helps = any(uses_efa(pool, machine) or machine.accelerator for machine in machines)
        # Size plays no part: a group that came and went with `nodes` would split a live pool.
        return None, helps and not (unsupported or reservation or pool.is_service)
    if reservation and reservation.is_block:
        raise PoolRefused(
            name, f"{where}: a Capacity Block takes no placement group.", "Leave it out."
        )
    if pool.placement != "true":
        if pool.placement not in facts.placement_groups:
            raise PoolRefused(
                name,
                f"{where}: there is no placement group '{pool.placement}' in {facts.region}.",
                "Use `auto`, `true`, `false` or the name of an existing group.",
            )
        return pool.placement, False
    if unsupported:
        raise PoolRefused(
            name,
            f"{where}: {unsupported[0]} cannot be in a cluster placement group.",
            "Set `placement: auto`, or use another type.",
        )
    return None, True


def _allowed_subnets(name: str, config: StackConfig, facts: Facts) -> list[SubnetPlan]:
    pool, subnets = config.pools[name], pool_subnets(name, config, facts)
    zones = pool.zones or config.zones
    for zone in zones:
        if zone not in facts.zones and zone not in {subnet.zone for subnet in subnets}:
            problem = f"zones: there is no zone '{zone}' in {facts.region}."
            fix = f"Choose from: {', '.join(facts.zones)}."
            if pool.zones:
                raise PoolRefused(name, f"pools.{name}.{problem}", fix)
            raise BadInput(problem, fix)
    return [s for zone in zones for s in subnets if s.zone == zone] if zones else subnets


def _markets(pool: PoolConfig, reservation: Reservation | None) -> list[Purchase]:
    if reservation and reservation.is_block:
        return ["capacity-block"]
    return ["spot", "on-demand"] if pool.market == "spot-first" else [pool.market]


def options_of(name: str, config: StackConfig, facts: Facts) -> PoolOptions:
    pool = config.pools[name]
    machines = machines_of(name, pool, facts)
    reservation = _reservation(name, pool, facts)
    placement_group, makes_group = _placement(name, pool, machines, facts)
    markets = _markets(pool, reservation)
    for machine in machines:
        if "spot" in markets and not machine.spot:
            raise PoolRefused(
                name,
                f"pools.{name}.market: {machine.name} is not sold as spot.",
                "Use `market: on-demand`, or another type.",
            )
    subnets = _allowed_subnets(name, config, facts)
    one_zone = placement_group or makes_group or reservation or pool.provision == "fleet"
    one_zone = one_zone or any(uses_efa(pool, machine) for machine in machines)
    spreads = not one_zone and (pool.is_service or pool.subnet_ids or config.network.subnet_ids)

    found: dict[Choice, list[SubnetPlan]] = {}
    for market in markets:
        for machine in machines:
            zones = [reservation.zone] if reservation else facts.offered.get(machine.name, [])
            for subnet in (each for each in subnets if each.zone in zones):
                zone = None if spreads else subnet.zone
                choice = Choice(instance_type=machine.name, market=market, zone=zone)
                if spreads or choice not in found:
                    found.setdefault(choice, []).append(subnet)
    if not found:
        raise _no_zone(name, pool, subnets, reservation, facts)
    return PoolOptions(machines, markets, found, placement_group, makes_group, reservation)


def _no_zone(
    name: str,
    pool: PoolConfig,
    subnets: list[SubnetPlan],
    reservation: Reservation | None,
    facts: Facts,
) -> PoolRefused:
    allowed = ", ".join(dict.fromkeys(subnet.zone for subnet in subnets)) or "none"
    offered = sorted({zone for each in pool.instance_type for zone in facts.offered.get(each, [])})
    wanted = pool.reservation or " or ".join(pool.instance_type)
    elsewhere = [reservation.zone] if reservation else offered
    return PoolRefused(
        name,
        f"pools.{name}: no zone that it may use ({allowed}) offers {wanted}.",
        f"It is in {', '.join(elsewhere)}: change `zones` or `subnet_ids`."
        if elsewhere
        else f"No zone in {facts.region} does: change `aws:region` or the type.",
    )


def ranked(options: PoolOptions, shared_zones: list[str]) -> list[Choice]:
    """The choices, with zones that other pools can share first: EFA does not cross zones."""
    types = [machine.name for machine in options.machines]

    def rank(choice: Choice) -> tuple[int, int, bool]:
        market, kind = options.markets.index(choice.market), types.index(choice.instance_type)
        return market, kind, choice.zone not in shared_zones

    return sorted(options.subnets, key=rank)
