"""`up`, `scale`, `extend`, `allow` and `down`, with `plan` and `status`."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from infra.model.errors import BadInput
from runner.cli import common
from runner.cli.plan import plan as plan
from runner.cli.status import show_status
from runner.cli.status import status as status

if TYPE_CHECKING:
    from runner import Cluster
    from runner.stack.down import Teardown


@click.command()
@common.stack_option
@click.option("--wait", type=common.DURATION, help="Keep trying for this long [each choice once].")
@common.json_option
def up(stack: str | None, wait: float | None, as_json: bool) -> None:
    """Create or update a stack, trying other zones, types and markets until it is whole."""
    from runner import Cluster
    from runner.cli.display import progress

    with Cluster.up(stack, wait=wait, progress=progress()) as cluster:
        show_status(cluster.status(), as_json)


@click.command()
@click.option("--pool", metavar="NAME", help="The pool [the only one, apart from the head].")
@click.option("--wait", type=common.DURATION, help="Keep asking for this long if AWS refuses.")
@click.option("--force", is_flag=True, help="Also remove nodes that do not answer.")
@common.json_option
@common.with_cluster()
@click.argument("size", nargs=-1, required=True, metavar="[POOL=]COUNT")
def scale(
    cluster: "Cluster",
    size: tuple[str, ...],
    pool: str | None,
    wait: float | None,
    force: bool,
    as_json: bool,
) -> None:
    """Resize a pool and wait for it. No node is taken from a job."""
    from runner.text import join_names, plural

    given = re.fullmatch(r"(?:([^\s=]+)[ =])?([0-9]{1,9})", " ".join(size))
    if not given or (pool and given[1] not in (None, pool)):
        raise BadInput(
            f"'{' '.join(size)}' is not the size of one pool.", "Write `scale 4` or `scale gpu=4`."
        )
    scaled = cluster.scale(int(given[2]), given[1] or pool, wait=wait, force=force)
    if as_json:
        common.print_json(scaled)
        return
    changes = {"Added": scaled.added, "Removed": scaled.removed}
    said = [
        f"{verb} {join_names([n.name for n in nodes])}." for verb, nodes in changes.items() if nodes
    ]
    click.echo(" ".join([f"Pool '{scaled.pool}' has {plural(scaled.size, 'node')}.", *said]))


@click.command()
@common.json_option
@common.with_cluster()
@click.argument("duration", type=common.DURATION)
def extend(cluster: "Cluster", duration: float, as_json: bool) -> None:
    """Postpone the deadline by DURATION, such as 4h."""
    from infra.model.pinned import format_deadline

    deadline = cluster.extend(duration)
    if as_json:
        common.print_json({"deadline": deadline})
    else:
        click.echo(f"Every machine now goes at {format_deadline(deadline)}.")


@click.command()
@click.option("--for", "duration", type=common.DURATION, default="12h", help="How long [12h].")
@common.json_option
@common.with_cluster()
@click.argument("address", required=False)
def allow(cluster: "Cluster", address: str | None, duration: float, as_json: bool) -> None:
    """Open SSH for a while to ADDRESS, an IPv4 address or range [your own]."""
    from infra.model.pinned import format_deadline

    allowed = cluster.allow(address, duration)
    if as_json:
        common.print_json(allowed)
    elif allowed.cidr:
        click.echo(f"SSH is open to {allowed.cidr} until {format_deadline(allowed.until)}.")
    else:
        click.echo("A local stack has no firewall: only this machine can reach it.")


@click.command()
@common.stack_option
@click.option("--force", is_flag=True, help="Stop running jobs, and break another machine's lock.")
@common.json_option
def down(stack: str | None, force: bool, as_json: bool) -> None:
    """Destroy a stack, and check that AWS has none of it left. Results stay in the store."""
    from runner import Cluster
    from runner.cli.display import progress

    show_teardown(lambda: Cluster.down(stack, force=force, progress=progress()), as_json)


def show_teardown(tear_down: "Callable[[], Teardown | None]", as_json: bool) -> "Teardown | None":
    from runner.stack.down import LeftBehind
    from runner.text import join_names

    try:
        done = tear_down()
    except LeftBehind as error:
        if as_json:
            common.print_json(error.teardown)
        raise
    if as_json:
        common.print_json(done)
    elif done:
        if done.stopped_jobs:
            click.echo(f"Stopped {join_names(done.stopped_jobs)}.")
        for resource in done.swept:
            click.echo(f"Removed {resource}, which Pulumi would have left.")
        kept = f" Logs and outputs stay in {done.store}." if done.store else ""
        click.echo(f"Nothing is left of stack '{done.stack}'.{kept}")
    return done
