"""The commands for jobs that have been handed in."""

import shlex
import time
from typing import TYPE_CHECKING

import click

from infra.model.durations import format_duration
from runner.cli import common
from runner.cli.display import has_colour
from runner.text import format_bytes, plural

if TYPE_CHECKING:
    from runner import Cluster, JobInfo, Outcome


@click.command()
@common.json_option
@common.with_cluster(results_only=True)
def jobs(cluster: "Cluster", as_json: bool) -> None:
    """List jobs, oldest first."""
    listed = cluster.jobs()
    if as_json:
        common.print_json(listed)
    else:
        common.print_table(
            ("ID", "NAME", "STATE", "ATTEMPTS", "EXIT", "AGE", "STORED", "DETAIL"),
            map(_row, listed),
        )


def _row(job: "JobInfo") -> tuple[object, ...]:
    from runner.domain.outcome import headline

    if job.waiting:
        detail = f"waiting {job.waiting}"
    else:
        detail = (
            headline(job.failure) if job.failure and job.ended else shlex.join(job.command)[:60]
        )
    age = format_duration(max(time.time() - job.created, 0))
    return (
        job.id,
        job.name,
        job.state,
        job.attempts,
        job.exit_code,
        age,
        format_bytes(job.stored_bytes),
        detail,
    )


@click.command()
@click.argument("job", required=False)
@click.option("--follow", "-f", is_flag=True, help="Go on until the job ends.")
@click.option(
    "--rank", type=click.IntRange(min=0), multiple=True, help="Only this rank. May be repeated."
)
@common.with_cluster(results_only=True)
def logs(cluster: "Cluster", job: str | None, follow: bool, rank: tuple[int, ...]) -> None:
    """Print a job's output, the newest job's by default. Leaving never stops the job."""
    from runner import LabelledOutput

    output = LabelledOutput(ranks=rank or None, colour=has_colour())
    if outcome := cluster.job(job).logs(output, follow=follow):
        common.print_outcome(outcome, as_json=False)


@click.command()
@click.argument("job")
@common.json_option
@common.with_cluster(results_only=True)
def wait(cluster: "Cluster", job: str, as_json: bool) -> int:
    """Wait for a job, restart it as it allows, and exit with its status.

    For a sweep's group, the status is that of the first job that did not succeed.
    """
    if _is_group(job):
        return _print_outcomes(cluster.wait_group(job), as_json)
    return common.print_outcome(cluster.job(job).wait(), as_json)


@click.command()
@click.argument("job")
@common.json_option
@common.with_cluster(results_only=True)
def cancel(cluster: "Cluster", job: str, as_json: bool) -> None:
    """Stop a job or a sweep's group, and wait until none of its processes is left."""
    if _is_group(job):
        _print_outcomes(cluster.cancel_group(job), as_json)
    else:
        common.print_outcome(cluster.job(job).cancel(), as_json)


def _is_group(name: str) -> bool:
    from runner.queue.groups import GROUP_ID

    return GROUP_ID.fullmatch(name) is not None


def _print_outcomes(outcomes: "list[Outcome]", as_json: bool) -> int:
    if as_json:
        common.print_json(outcomes)
    codes = [common.print_outcome(outcome, as_json=False) for outcome in outcomes]
    return next(filter(None, codes), 0)


@click.command()
@click.argument("job")
@common.json_option
@common.with_cluster()
def dump(cluster: "Cluster", job: str, as_json: bool) -> None:
    """Show where every rank of a running job is, without stopping it."""
    from runner.domain.stack_dumps import describe_stacks

    stacks = cluster.job(job).dump()
    common.print_json(stacks) if as_json else click.echo(describe_stacks(stacks))


@click.command()
@click.argument("job")
@click.argument("folder", metavar="DIR")
@common.json_option
@common.with_cluster(results_only=True)
def fetch(cluster: "Cluster", job: str, folder: str, as_json: bool) -> None:
    """Copy a job's outputs into DIR."""

    files = cluster.job(job).fetch(folder)
    if as_json:
        common.print_json(files)
        return
    click.echo(f"Fetched {plural(len(files), 'file')} into {folder}.", err=True)
    if partial := sum(file.suffix == ".partial" for file in files):
        click.echo(f"{partial} that the job was still writing end in .partial.", err=True)


@click.command()
@click.argument("job", nargs=-1, required=True)
@common.json_option
@common.with_cluster(results_only=True)
def rm(cluster: "Cluster", job: tuple[str, ...], as_json: bool) -> None:
    """Delete jobs that have ended, with their logs and outputs."""

    handles = {handle.id: handle for handle in map(cluster.job, job)}
    freed = {job_id: handle.remove() for job_id, handle in handles.items()}
    if as_json:
        common.print_json([{"id": job_id, "freed_bytes": size} for job_id, size in freed.items()])
        return
    for job_id, size in freed.items():
        click.echo(f"Removed job {job_id}, and freed {format_bytes(size)}.", err=True)
