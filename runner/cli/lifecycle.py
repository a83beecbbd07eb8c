"""Commands."""

from runner.cli.status import status as status
