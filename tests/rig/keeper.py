"""Run a command, adopt its orphans, and kill them all when standard input closes.

The pipe also closes when the test process crashes, so nothing outlives a test run.
"""

import contextlib
import ctypes
import os
import signal
import sys

import processes

PR_SET_CHILD_SUBREAPER = 36


def reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def main(argv):
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGCHLD, reap)
    os.posix_spawn(
        argv[0],
        argv,
        os.environ,
        file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
        setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],  # Python ignores these; children must not
    )
    sys.stdin.buffer.read()
    processes.kill_all(lambda: processes.descendants(os.getpid()))
    reap()


if __name__ == "__main__":
    main(sys.argv[1:])
