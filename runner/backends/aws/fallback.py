"""Choosing the zone, type and market to try after AWS refuses a pool. Pure."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from infra.model.pinned import Choice


@dataclass
class FallbackSearch:
    """The choices that each movable pool has, and those that AWS has refused."""

    choices: Mapping[str, Sequence[Choice]]
    """For each pool that may move, best first."""
    refused: set[tuple[str, Choice]] = field(default_factory=set)

    def refuse(self, pool: str, choice: Choice, in_every_zone: bool = False) -> None:
        """Rules out a choice. A quota, unlike a shortage, rules it out in every zone."""
        self.refused.add((pool, choice))
        if in_every_zone:
            kind = (choice.instance_type, choice.market)
            same = (c for c in self.choices[pool] if (c.instance_type, c.market) == kind)
            self.refused.update((pool, each) for each in same)

    def left(self, pool: str) -> list[Choice]:
        return [each for each in self.choices[pool] if (pool, each) not in self.refused]

    def move(
        self, current: Mapping[str, Choice], empty: Collection[str]
    ) -> dict[str, Choice] | None:
        """A choice for each `empty` pool, and for each that must follow. None if one has none.

        Pools that shared a zone stay in one as long as any choice allows it: EFA does not cross
        zones, and traffic that does is paid for.
        """
        if not all(self.left(pool) for pool in empty):
            return None
        leader = min(empty, key=lambda pool: (current[pool].zone is None, pool))
        zone = current[leader].zone
        party = [p for p in self.choices if p in empty or (zone and current[p].zone == zone)]

        def beside(pool: str, led: Choice) -> Choice | None:
            options = ([] if pool in empty else [current[pool]]) + self.left(pool)
            return next((c for c in options if not led.zone or c.zone in (led.zone, None)), None)

        for led in self.left(leader):
            placed = {pool: led if pool == leader else beside(pool, led) for pool in party}
            if all(placed.values()):
                return {p: c for p, c in placed.items() if c and (p in empty or c != current[p])}
        return {pool: self.left(pool)[0] for pool in empty}
