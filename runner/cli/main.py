"""The entry point: gathers the commands, and turns errors into one message and an exit status."""

import errno
import gc
import os
import signal
import sys

import click

from infra.model.errors import MusterError
from runner.cli import branches, examine, jobs, launch, nodes, project, stack
from runner.cli.common import Terminated
from runner.cli.repeats import CheckingGroup


@click.group(
    cls=CheckingGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="muster", message="muster %(version)s")
def muster() -> None:
    """Run commands and jobs across a short-lived cluster."""


for module in (launch, jobs, nodes, stack, examine, project, branches):
    for command in vars(module).values():
        if isinstance(command, click.Command):
            muster.add_command(command)


def _terminate(*_: object) -> None:
    raise Terminated


def main() -> None:
    gc.set_threshold(50_000)  # imports make many objects and no garbage
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # finding them reads every package
    signal.signal(signal.SIGTERM, _terminate)
    # A shell starts a background command with SIGINT ignored, and scripts still send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        code = muster.main(standalone_mode=False)
    except click.ClickException as error:
        error.show()
        code = error.exit_code
    except click.Abort:
        code = 130
    except MusterError as error:
        click.echo(f"error: {error}", err=True)
        code = error.exit_code
    except OSError as error:
        where = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        click.echo(f"error: {where}{error.strerror or error}", err=True)
        if error.errno == errno.EMFILE:
            click.echo("Raise the hard limit (`ulimit -Hn`) to three for each node.", err=True)
        code = 125
    gc.freeze()  # or Python spends a tenth of a second on taking them apart
    sys.exit(code or 0)
