"""`status`."""

import time
from collections.abc import Sequence

import click

import runner
from infra.model.durations import format_duration
from infra.model.errors import ClusterError
from runner.cli import common

_WATCH_EVERY = 3.0


@common.cluster_command()
@click.option("--watch", "-w", is_flag=True, help="Keep showing it, with the queue, until Ctrl-C.")
def status(cluster: "runner.Cluster", watch: bool, as_json: bool) -> None:
    """Show the nodes, the pools, the time left and the cost. Needs no SSH."""
    if not watch:
        return show_status(cluster.status(), as_json)
    while True:
        try:
            found, queue = cluster.status(), cluster.queue_state()
            click.clear()  # only on a terminal
            if as_json:
                common.print_json({**vars(found), "queue": queue})
            else:
                show_status(found, as_json=False)
                _show_queue(queue)
        except ClusterError as error:
            click.echo(f"warning: {error.message}", err=True)
        time.sleep(_WATCH_EVERY)


def _show_queue(queue: "runner.QueueState") -> None:
    controller = "A controller is alive" if queue.controller_alive else "No controller is alive"
    click.echo(
        f"\nQueue: {queue.running} running, {sum(queue.waiting.values())} waiting. {controller}."
    )
    for why, count in queue.waiting.items():
        click.echo(f"  {count} waiting {why}")
    click.echo()


def show_status(found: "runner.Status", as_json: bool) -> None:
    if as_json:
        common.print_json(found)
        return
    if machines := found.nodes + ([found.gateway] if found.gateway else []):
        rows = [_node_row(node) for node in machines]
        _table(("NODE", "POOL", "ADDRESS", "STATE", "TYPE", "ZONE", "INSTANCE", "NOTE"), rows)
        click.echo()
    pools = [
        (
            name,
            f"{pool.running}/{pool.size}",
            pool.min_nodes,
            pool.max_nodes,
            pool.instance_type,
            pool.market,
            ",".join(pool.zones) or None,
        )
        for name, pool in found.pools.items()
    ]
    _table(("POOL", "NODES", "MIN", "MAX", "TYPE", "MARKET", "ZONES"), pools)
    if found.backend == "aws":
        click.echo("\n" + "\n".join(remarks(found)))


def _table(headings: tuple[str, ...], rows: Sequence[Sequence[object]]) -> None:
    """Without the columns that no row fills."""
    used = [i for i in range(len(headings)) if any(row[i] is not None for row in rows)]
    common.print_table([headings[i] for i in used], [[row[i] for i in used] for row in rows])


def _node_row(node: "runner.Node") -> tuple[object, ...]:
    notes = ", ".join(["spot"] * node.spot + ["outdated"] * node.outdated) or None
    where = (node.instance_type, node.zone, node.instance_id)
    return (node.name, node.pool, node.address or None, node.state, *where, notes)


def remarks(found: "runner.Status") -> list[str]:
    from infra.model.costs import dollars
    from infra.model.pinned import format_deadline

    lines, flags = [], f"--stack {found.stack}"
    for name, pool in found.pools.items():
        if pool.reason:
            lines.append(f"Pool '{name}' is short: {pool.reason}")
        if pool.outdated:
            lines.append(
                f"Pool '{name}' has {pool.outdated} outdated, on an earlier image or type. "
                "Scaling down removes those first."
            )
    so_far = "unknown" if found.cost_usd is None else f"about ${found.cost_usd:,.2f}"
    lines.append(f"Machines: {dollars(found.hourly_usd)} now. Cost so far: {so_far}.")
    when, billing = format_deadline(found.deadline), ", ".join(map(str, found.bills_after_deadline))
    if found.expired:
        lines.append(f"It expired at {when}. Run `down {flags}`, then `up {flags}` for a new one.")
        lines.append(f"Still billing: {billing}.")
    elif found.deadline:
        left = format_duration(found.seconds_left or 0)
        lines.append(f"Every machine goes in {left}, at {when}. `extend` postpones that.")
        lines.append(f"Still billing after that: {billing}.")
    else:
        lines.append(f"There is no deadline: the machines bill until `down {flags}`.")
    return lines
