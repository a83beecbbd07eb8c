"""`python -m runner`, which is the same as the `muster` command."""

import signal

# A signal during the imports would give a traceback. `main` lets them through.
signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))

from runner.cli.main import main  # noqa: E402

main()
