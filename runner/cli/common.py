"""What the commands share: naming a cluster, and printing results."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from infra.model.durations import parse_duration
from infra.model.errors import BadInput
from runner.cli.display import has_colour, progress

if TYPE_CHECKING:
    from runner import Cluster, Outcome

_LIBRARY = ["runner.cluster.blocking"]

Command = Callable[..., Any]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
stack_option = click.option(
    "--stack", "-s", metavar="NAME", help="The Pulumi stack [the selected one]."
)
on_option = click.option(
    "--on", multiple=True, metavar="NAMES", help="Only these nodes or pools, or `chief`."
)
TAKES_A_COMMAND = {"allow_interspersed_args": False}
"""Context settings under which all that follows the command's first word belongs to it."""


class Terminated(KeyboardInterrupt):
    """SIGTERM, which is an interrupt that never asks."""


class DurationType(click.ParamType[float]):
    name = "duration"

    def convert(self, value: Any, param: Any, ctx: Any) -> float:
        try:
            return parse_duration(value) if isinstance(value, str) else float(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


DURATION = DurationType()


def with_cluster(*, results_only: bool = False) -> Callable[[Command], Command]:
    """Adds the options that name a cluster, and passes the open `Cluster` as the first argument.

    The command's return value is the exit status.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def opened(**options: Any) -> Any:
            names = {
                key: options.pop(key, None) for key in ("stack", "hosts", "ssh_config", "store")
            }
            with open_cluster(**names, results_only=results_only) as cluster:
                return command(cluster, **options)

        if results_only:
            opened = click.option("--store", metavar="URL", help="Read this store, with no stack.")(
                opened
            )
        return cluster_options(opened)

    return decorate


def cluster_options(command: Command) -> Command:
    for option in (
        click.option(
            "--ssh-config", metavar="FILE", help="With --hosts, in place of ~/.ssh/config."
        ),
        click.option("--hosts", metavar="FILE", help="Your own machines, in place of a stack."),
        stack_option,
    ):
        command = option(command)
    return command


def open_cluster(
    stack: str | None,
    hosts: str | None,
    ssh_config: str | None,
    store: str | None = None,
    results_only: bool = False,
) -> "Cluster":
    named = {"--stack": stack, "--hosts": hosts, "--store": store}
    given = [flag for flag, value in named.items() if value is not None]
    if len(given) > 1:
        raise BadInput(f"{' and '.join(given)} each name a cluster.", "Give only one of them.")
    if given and not named[given[0]]:  # an unset shell variable must not mean the selected stack
        raise BadInput(f"{given[0]} is empty.", "Give it a value, or leave it out.")
    if ssh_config and not hosts:
        raise BadInput(
            "--ssh-config goes with --hosts.", "A stack brings its own keys and addresses."
        )
    from runner.backends.open import open_stack

    # Before the import, which it overlaps with its wait for Pulumi.
    backend = (
        None if hosts or store else open_stack(stack, results_only=results_only, preload=_LIBRARY)
    )
    from runner import AsyncCluster, Cluster

    if backend:
        return Cluster(AsyncCluster(backend, progress()))
    if hosts:
        return Cluster.from_hosts(hosts, ssh_config=ssh_config, progress=progress())
    return Cluster.from_store(str(store), progress=progress())


def assignments(flag: str, texts: Iterable[str]) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts]
    for name, equals, _ in pairs:
        if not equals:
            raise BadInput(f"{flag} {name} has no value.", f"Write {flag} {name}=VALUE.")
    return {name: value for name, _, value in pairs}


def print_json(value: object) -> None:
    def plain(each: Any) -> Any:
        if dataclasses.is_dataclass(each):
            return {field.name: getattr(each, field.name) for field in dataclasses.fields(each)}
        if hasattr(each, "model_dump"):
            return each.model_dump()
        return each.isoformat() if isinstance(each, datetime) else str(each)

    click.echo(json.dumps(value, indent=2, default=plain))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Never wraps or cuts a cell, so that ids can be copied and lines can be searched."""
    cells = [
        list(headings),
        *([_cell(cell) for cell in row] for row in rows),
    ]
    widths = [max(len(row[column]) for row in cells) for column in range(len(headings))]
    for number, row in enumerate(cells):
        line = "  ".join(map(str.ljust, row, widths)).rstrip()
        click.echo(click.style(line, bold=True) if number == 0 and has_colour() else line)


def _cell(value: object) -> str:
    text = "-" if value is None else str(value)
    return text if text.isprintable() else repr(text)[1:-1]


def print_outcome(outcome: "Outcome", as_json: bool) -> int:
    """Returns the job's exit status."""
    if as_json:
        print_json(outcome)
    headline, _, rest = outcome.report().partition("\n")
    if has_colour():
        headline = click.style(headline, fg="green" if outcome.succeeded else "red", bold=True)
    click.echo(f"{headline}\n{rest}".rstrip(), err=True)
    return outcome.exit_code
