"""Why a process ended, read from its status and last output; and which failure to blame."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence

from .protocol import Cause, FailureReport

_TRACEBACK = "Traceback (most recent call last):"
_EXCERPT_LINES = 40

_GPU_OOM = re.compile(
    r"(CUDA|HIP)( error:)? out of memory|OutOfMemoryError: CUDA|CUBLAS_STATUS_ALLOC_FAILED"
    r"|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor|Cuda failure.*out of memory"
)
_HOST_OOM = re.compile(
    r"\bMemoryError|ArrayMemoryError|std::bad_alloc|can(not|'t) allocate memory", re.I
)
DISK_FULL = re.compile(r"No space left on device|Dis[ck] quota exceeded")  # macOS says "Disc"
_BLAMES_A_PEER = re.compile(
    r"gloo.*(Connection (reset|closed) by peer|Read error|Broken pipe|Timed out|Socket closed)"
    r"|ncclRemoteError|remote process exited|NCCL communicator was aborted"
    r"|Watchdog caught collective operation timeout|DistNetworkError|DistStoreError"
    r"|RendezvousConnectionError|ORTE (has lost|was unable)|PRTE has lost communication"
    r"|mca_btl_tcp.*(reset by peer|Broken pipe)|another task died",
)


def excerpt_of(stdout: str, stderr: str) -> str:
    """The last traceback if there is one, else the last lines."""
    text = next((text for text in (stderr, stdout) if _TRACEBACK in text), None)
    if text:
        text = text[text.rfind("\n", 0, text.rindex(_TRACEBACK)) + 1 :]
    else:
        text = "\n".join(stdout.rstrip().split("\n")[-5:] + stderr.rstrip().split("\n")[-15:])
    # Of a progress bar, only what was last drawn.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.strip("\n").split("\n")]
    lines = [re.sub(r"^\[rank\d+\]: ?", "", line)[:400] for line in lines]
    if len(lines) > _EXCERPT_LINES:
        lines = [*lines[:10], "  ...", *lines[11 - _EXCERPT_LINES :]]
    plain = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", "\n".join(lines))
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", plain)


def diagnose(
    node: str, rank: int | None, code: int, tails: tuple[str, str], oom: bool
) -> FailureReport:
    """`code` is negative for a signal. `oom` says that the kernel has just killed for memory."""
    excerpt = excerpt_of(*tails)
    cause: Cause
    if code < 0 and -code != signal.SIGABRT:
        # Killed from outside: whatever it printed earlier is not why.
        cause = "host_oom" if oom and -code == signal.SIGKILL else "signal"
    elif _GPU_OOM.search(excerpt):
        cause = "gpu_oom"
    elif _HOST_OOM.search(excerpt) or (oom and (code == 137 or "signal: Killed" in excerpt)):
        cause = "host_oom"
    elif DISK_FULL.search(excerpt):
        cause = "disk_full"
    elif code < 0:
        cause = "signal"
    else:
        cause = "exception" if _TRACEBACK in excerpt else "exit"
    return FailureReport(
        node=node,
        rank=rank,
        cause=cause,
        exit_code=128 - code if code < 0 else code,
        signal=-code if code < 0 else None,
        excerpt=excerpt,
        echo=cause in ("exception", "exit", "signal") and bool(_BLAMES_A_PEER.search(excerpt)),
        after_stop=False,
    )


def doubt(failure: FailureReport) -> int:
    """0 for a failure that stands by itself, and more the likelier that it followed another."""
    if failure["echo"]:
        return 4 if failure["after_stop"] else 3
    if failure["after_stop"]:
        # A rank can print its traceback, and be slower to exit than the peers that it broke.
        return 2 if _TRACEBACK in failure["excerpt"] or failure["rank"] is None else 5
    # A shutdown or MPI_Abort sends TERM all round, and a launcher dies with its ranks.
    return 1 if failure["signal"] == signal.SIGTERM or failure["cause"] == "launcher" else 0


def blame(failures: Sequence[FailureReport]) -> FailureReport:
    """The earliest of the least doubtful. The order is one of arrival, never of clocks."""
    return min(failures, key=doubt)
