"""The `muster` command."""

from muster.packages import claim


def main() -> None:
    claim()
    from runner.cli import main as cli

    cli.main()


if __name__ == "__main__":
    main()
