"""What `launch --dry-run` prints."""

import shlex
from typing import TYPE_CHECKING

import click

import runner
from runner.cli import common
from runner.domain.stack_dumps import ranks_text

if TYPE_CHECKING:
    from runner.node.protocol import Task


def print_dry_run(
    cluster: "runner.Cluster", job: "runner.Job", resume: str | None, as_json: bool
) -> None:
    tasks = cluster.dry_run(job, resume=resume)
    common.print_json(tasks) if as_json else _print_tasks(tasks)


def _print_tasks(tasks: "list[Task]") -> None:
    def shown(argv: list[str], env: dict[str, str]) -> str:
        # Braces are ours, and are left bare to be read as placeholders.
        words = [*(f"{name}={value}" for name, value in env.items()), *argv]
        return " ".join(shlex.quote(word) if " " in word else word for word in words)

    first = tasks[0]
    lines = [f"Each rank runs: {shlex.join(first['command'])}"]
    lines += [f"  with {shlex.quote(f'{name}={value}')}" for name, value in first["env"].items()]
    if first["setup"]:
        lines.append(f"Setup: {first['setup']['script']}")
    if first["container"]:
        lines.append(f"Container: {first['container']['image']}")
    for task in tasks:
        launch = task["launch"]
        ranks = (
            ranks_text(rank["rank"] for rank in launch["ranks"]) if launch["ranks"] else "no rank"
        )
        lines.append(
            f"\n{task['node']['name']} ({task['node']['address']}): {ranks}, {task['slots']} of "
            f"{task['node_slots']} slots"
        )
        lines += [
            f"  {shown(**process)}" for process in (*launch["services"], *launch["launchers"])
        ]
    lines.append("\nHostfile:\n" + first["launch"]["files"]["hostfile"])
    lines.append("Nothing was started. Each node fills in the {placeholders}.")
    click.echo("\n".join(lines).encode("utf-8", "surrogateescape"))
