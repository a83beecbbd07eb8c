"""The `doctor` command, which runs the health checks and prints their findings."""

import textwrap

import click

import runner
from infra.model.errors import ClusterError
from runner.cli import common
from runner.cli.display import has_colour
from runner.text import join_names, plural

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


@common.cluster_command()
@common.on_option
def doctor(cluster: "runner.Cluster", on: tuple[str, ...], as_json: bool) -> int:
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


def _print_finding(finding: "runner.Finding") -> None:
    status = f"{finding.status:<7}"
    if has_colour():
        status = click.style(status, fg=_COLOURS[finding.status])
    where = "" if finding.status == "ok" else f"{join_names(list(finding.nodes))}: "
    click.echo(f"{status}  {finding.check:<8}  {where}{finding.message}")
    if finding.fix:
        click.echo(textwrap.indent(finding.fix, " " * 19))
