"""`hostfile` and `exec`."""

import os
import signal
import sys
from typing import TYPE_CHECKING

import click

from runner.cli import common

if TYPE_CHECKING:
    from runner import Cluster, Result


@click.command()
@click.option(
    "--format",
    default="openmpi",
    metavar="F",
    help="openmpi, mpich, deepspeed, plain or json [openmpi].",
)
@common.on_option
@common.json_option
@common.with_cluster()
def hostfile(cluster: "Cluster", format: str, on: tuple[str, ...], as_json: bool) -> None:
    """Print a hostfile for the live nodes."""
    click.echo(cluster.hostfile("json" if as_json else format, on), nl=False)


@click.command("exec", context_settings=common.TAKES_A_COMMAND)
@common.on_option
@click.option("--env", multiple=True, metavar="K=V", help="Set a variable.")
@click.option("--timeout", type=common.DURATION, help="Stop the command after this long.")
@click.option("--stream", is_flag=True, help="Show lines as they come, and fold nothing.")
@common.json_option
@common.with_cluster()
@click.argument("command", nargs=-1, required=True)
def exec_(
    cluster: "Cluster",
    command: tuple[str, ...],
    on: tuple[str, ...],
    env: tuple[str, ...],
    timeout: float | None,
    stream: bool,
    as_json: bool,
) -> int:
    """Run a short command on every node. One word is bash; several are passed as they are."""
    from runner.cli.folding import FoldedOutput, ReaderGone

    output = None if as_json else FoldedOutput(fold=not stream, colour=common.has_colour())
    words = command[0] if len(command) == 1 else command
    variables = common.assignments("--env", env)
    results = []
    try:
        results = cluster.run(words, on=on, env=variables, timeout=timeout, output=output)
    except ReaderGone:
        # Python would otherwise complain at exit of what it cannot flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    finally:
        if output:
            output.finish([result.node.name for result in results])
    if output:
        _print_failures(results)
    else:
        fields = ("exit_code", "stdout", "stderr", "error")
        common.print_json(
            [{"node": r.node.name, **{f: getattr(r, f) for f in fields}} for r in results]
        )
    return next((result.exit_code for result in results if result.exit_code), 0)


def _print_failures(results: "list[Result]") -> None:
    by_code: dict[int, list[str]] = {}
    for result in results:
        if result.error:
            print(f"error: {result.error}", file=sys.stderr)
        else:
            by_code.setdefault(result.exit_code, []).append(result.node.name)
    if any(result.exit_code for result in results):
        for code, names in sorted(by_code.items()):
            print(f"exit {code}: {', '.join(names)}", file=sys.stderr)
