"""`python -m runner`, which is the same as the `muster` command."""

from runner.cli.main import main

main()
