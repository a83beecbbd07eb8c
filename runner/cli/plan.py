"""`plan`."""

from collections import Counter
from typing import TYPE_CHECKING

import click

from runner.cli import common

if TYPE_CHECKING:
    from infra.model.plan import Plan, PoolPlan


@click.command()
@common.stack_option
@click.option("--config", metavar="FILE", help="Plan this file: as a new stack, or for --stack.")
@common.json_option
def plan(stack: str | None, config: str | None, as_json: bool) -> None:
    """Show the nodes and the price of what `up` would make. Creates nothing."""
    from infra.model.plan import Plan
    from runner import Cluster
    from runner.cli.display import progress

    made = Cluster.plan(stack, config)
    for warning in made.warnings:
        progress().warn(warning)
    if as_json:
        common.print_json(made.model_dump(mode="json"))
    elif isinstance(made, Plan):
        _show(made)
    else:
        rows = [(name, pool.nodes, pool.max_nodes) for name, pool in made.pools.items()]
        common.print_table(("POOL", "NODES", "MAX"), rows)
        click.echo("\nThe nodes are SSH servers on this machine, and cost nothing.")


def _show(made: "Plan") -> None:
    from infra.model import costs

    rows = [(name, *_pool_row(pool)) for name, pool in made.pools.items()]
    if gateway := made.gateway:
        where, price = (
            (gateway.instance_type, "on-demand", gateway.subnets[0].zone),
            gateway.hourly_usd,
        )
        rows.append(("(gateway)", 1, 1, *where, None, "1 plain", _money(price), _money(price)))
    headings = ("POOL", "NODES", "MAX", "TYPE", "MARKET", "ZONES", "ACCELERATORS", "INTERFACES")
    common.print_table((*headings, "$/HOUR", "AT MAX"), rows)
    click.echo(f"\nAccess: {made.access}, with SSH open to {', '.join(made.allow_from) or 'none'}.")
    for name, pool in made.pools.items():
        if others := sum(choice != pool.choice for choice in pool.choices):
            click.echo(f"If pool '{name}' is refused, `up` has {others} more to try.")
    click.echo("\n".join(costs.summary(made).splitlines()[len(made.pools) :]))


def _pool_row(pool: "PoolPlan") -> tuple[object, ...]:
    kinds = Counter("plain" if each.type == "interface" else each.type for each in pool.interfaces)
    return (
        pool.nodes,
        pool.max_nodes,
        pool.instance_type,
        pool.choice.market,
        ",".join(dict.fromkeys(subnet.zone for subnet in pool.subnets)),
        f"{pool.accelerators} {pool.accelerator} each" if pool.accelerator else None,
        " + ".join(f"{count} {kind}" for kind, count in kinds.items()),
        _money(pool.hourly_usd),
        _money(pool.full_hourly_usd),
    )


def _money(usd: float | None) -> str:
    return "unknown" if usd is None else f"{usd:,.2f}"
