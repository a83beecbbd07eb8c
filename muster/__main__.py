"""The `muster` command."""

import signal

from muster.packages import claim


def main() -> None:
    # A signal during the imports would give a traceback. `cli.main` lets them through.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    claim()
    from runner.cli import main as cli

    cli.main()


if __name__ == "__main__":
    main()
