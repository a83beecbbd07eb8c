"""The `torchrun` launcher, with static rendezvous, the only kind that keeps our node order."""

from collections.abc import Sequence

from runner.launchers.base import SHIM, Share, blank_launches, process
from runner.node.protocol import LaunchPlan


def plan(shares: Sequence[Share]) -> list[LaunchPlan]:
    launches = blank_launches(shares)
    for node_rank, (share, launch) in enumerate(zip(shares, launches, strict=True)):
        options = [
            f"--nnodes={len(shares)}",
            f"--nproc-per-node={share.processes}",
            f"--node-rank={node_rank}",
            f"--master-addr={shares[0].node.address}",
            "--master-port={master_port}",
            "--no-python",
        ]
        launch["launchers"] = [process("python3", "{code}/bin/torchrun.py", *options, *SHIM)]
    return launches
