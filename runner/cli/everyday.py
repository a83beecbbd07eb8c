"""`put`, `get`, `ssh`, `ssh-config`, `forward` and `doctor`."""

import os
import re
import sys
import textwrap
import threading
from typing import TYPE_CHECKING, Any

import click

from infra.model.errors import BadInput, ClusterError
from runner.cli import common
from runner.text import format_bytes, join_names, plural

if TYPE_CHECKING:
    from runner import Cluster
    from runner.doctor.report import Finding
    from runner.remote.copy import Copied

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


@click.command()
@common.on_option
@common.json_option
@common.with_cluster()
@click.argument("source")
@click.argument("destination", default="~")
def put(
    cluster: "Cluster", source: str, destination: str, on: tuple[str, ...], as_json: bool
) -> int:
    """Copy a file or folder to every node [into its home]."""
    return _print_copies(cluster.put(source, destination, on=on), as_json)


@click.command()
@common.on_option
@common.json_option
@common.with_cluster()
@click.argument("source")
@click.argument("folder", default=".")
def get(cluster: "Cluster", source: str, folder: str, on: tuple[str, ...], as_json: bool) -> int:
    """Copy a file or folder from every node into FOLDER/NODE/."""
    return _print_copies(cluster.get(source, folder, on=on), as_json)


def _print_copies(copies: "list[Copied]", as_json: bool) -> int:
    if as_json:
        common.print_json([vars(copy) | {"node": copy.node.name} for copy in copies])
    elif done := [copy for copy in copies if not copy.error]:
        rows = [
            (c.node, c.files, format_bytes(c.size), click.format_filename(str(c.path)))
            for c in done
        ]
        common.print_table(("NODE", "FILES", "SIZE", "PATH"), rows)
    if skipped := sorted({path for copy in copies for path in copy.skipped}):
        click.echo(f"warning: Skipped sockets, pipes or devices: {join_names(skipped)}", err=True)
    for error in dict.fromkeys(copy.error for copy in copies if copy.error):
        click.echo(f"error: {error}", err=True)
    return max((copy.exit_code for copy in copies), default=0)


class _CommandAfterDashes(click.Command):
    """click drops `--`, which here tells a command from a node's name."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:at])
        ctx.params["command"] = args[at + 1 :]
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


@click.command(cls=_CommandAfterDashes)
@click.option("--on", metavar="NODE", help="The same as NODE.")
@common.cluster_options
@click.argument("node", required=False)
def ssh(node: str | None, on: str | None, command: list[str], **names: Any) -> None:
    """Log in to a node [the chief] with OpenSSH, or run a command there."""
    if node and on:
        raise BadInput(f"Both {node} and --on name a node.", "Put `--` before a command.")
    terminal = bool(command) and sys.stdin.isatty() and sys.stdout.isatty()
    with common.open_cluster(**names) as cluster:
        remote = command[0] if len(command) == 1 else command
        words = cluster.ssh_command(on if node is None else node, remote, terminal=terminal)
    os.execv(words[0], words)


@click.command("ssh-config")
@common.on_option
@common.json_option
@common.with_cluster()
def ssh_config(cluster: "Cluster", on: tuple[str, ...], as_json: bool) -> None:
    """Print an OpenSSH config for the nodes, for ssh, rsync and editors."""
    if as_json:
        common.print_json(cluster.ssh_options(on))
    else:
        click.echo(os.fsencode(cluster.ssh_config(on)), nl=False)


@click.command()
@click.option("--on", metavar="NODE", help="The node [the chief].")
@common.json_option
@common.with_cluster()
@click.argument("ports", metavar="[LOCAL:]PORT")
def forward(cluster: "Cluster", ports: str, on: str | None, as_json: bool) -> None:
    """Lead a port on 127.0.0.1 to a port on a node, until interrupted."""
    if not (match := re.fullmatch(r"(?:([0-9]{1,9}):)?([0-9]{1,9})", ports)):
        raise BadInput(
            f"Cannot read '{ports}' as a port.",
            "Write PORT or LOCAL:PORT. Only 127.0.0.1 is ever listened on.",
        )
    opened = cluster.forward(int(match[2]), on=on, local_port=int(match[1]) if match[1] else None)
    node, local, remote = opened.node.name, opened.local_port, opened.remote_port
    if as_json:
        common.print_json({"node": node, "local_port": local, "remote_port": remote})
    else:
        click.echo(f"127.0.0.1:{local} leads to port {remote} on {node}. Ctrl-C ends it.")
    threading.Event().wait()


@click.command()
@common.on_option
@common.json_option
@common.with_cluster()
def doctor(cluster: "Cluster", on: tuple[str, ...], as_json: bool) -> int:
    """Check the network, clocks, disks, GPUs, EFA and versions, and say what to fix."""
    report = cluster.doctor(on)
    if as_json:
        nodes = [vars(each) | {"node": each.node.name} for each in report.readings]
        common.print_json({"ok": report.ok, "findings": report.findings, "nodes": nodes})
    else:
        for finding in report.findings:
            _print_finding(finding)
        if problems := sum(finding.status == "problem" for finding in report.findings):
            click.echo(f"Found {plural(problems, 'problem')}.", err=True)
    return 0 if report.ok else ClusterError.exit_code


def _print_finding(finding: "Finding") -> None:
    status = f"{finding.status:<7}"
    if common.has_colour():
        status = click.style(status, fg=_COLOURS[finding.status])
    where = "" if finding.status == "ok" else f"{join_names(list(finding.nodes))}: "
    click.echo(f"{status}  {finding.check:<8}  {where}{finding.message}")
    if finding.fix:
        click.echo(textwrap.indent(finding.fix, " " * 19))
