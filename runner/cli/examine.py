"""The commands that examine the cluster: `doctor` for its health, and `spec` for its hardware."""

import textwrap

import click

import runner
from infra.model.errors import BadInput, ClusterError
from runner.cli import common
from runner.cli.display import has_colour, progress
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


@common.cluster_command()
@click.option(
    "--format",
    type=click.Choice(["table", "json", "autodist"], case_sensitive=False),
    help="`autodist` is a resource_spec.yml [table].",
)
@click.option("--key-file", metavar="PATH", help="For --format autodist: the key on the chief.")
@click.option("--probe", is_flag=True, help="Ask each node for its devices and their links.")
@click.option("--measure", is_flag=True, help="Measure bandwidth and latency between nodes.")
@click.option("--seconds", default=0.5, help="With --measure: time per pair and direction [0.5].")
@click.option("--rounds", default=15, help="With --measure: the most partners per node [15].")
def spec(
    cluster: "runner.Cluster",
    format: str | None,
    key_file: str | None,
    probe: bool,
    measure: bool,
    seconds: float,
    rounds: int,
    as_json: bool,
) -> None:
    """Describe the nodes, their devices and the links between them."""
    if as_json and format not in (None, "json"):
        raise BadInput(f"--json and --format {format} each choose a format.", "Give only one.")
    if key_file and format != "autodist":
        raise BadInput("--key-file goes with --format autodist.", "Add that, or leave it out.")
    if measure:
        found = cluster.measure(seconds=seconds, rounds=rounds)
    else:
        found = cluster.probe() if probe else cluster.spec
    if as_json or format == "json":
        common.print_json(found.to_json())
    elif format == "autodist":
        click.echo(found.to_autodist(key_file), nl=False)
    else:
        _print_spec(found)
    if not as_json and not all(node.devices_known for node in found.node_specs):
        progress().note("The list does not say which GPUs its hosts have. --probe asks them.")
    if measure and not found.measurements:
        progress().note("With one node there is nothing to measure.")
    for host, fault in found.slow_nodes.items():
        progress().warn(f"{host} is slow: it {fault}.")
    if failed := [each for each in found.measurements if each.error]:
        lines = [f"  {each.sender} to {each.receiver}: {each.error}" for each in failed[:10]]
        raise ClusterError(
            "\n".join([f"{len(failed)} of {len(found.measurements)} links failed:", *lines]),
            "Nodes need to reach one another on every TCP port. Check their firewalls.",
        )


def _print_spec(found: "runner.ResourceSpec") -> None:
    from runner.spec import render

    common.print_table(render.NODE_HEADINGS, render.node_rows(found.node_specs))
    click.echo("NETWORK and GPU TO GPU are nominal, in Gbit/s each way.")
    if found.measurements:
        hosts = [node.host for node in found.node_specs]
        click.echo("\n".join(["", *render.matrices(hosts, found.measurements)]))
