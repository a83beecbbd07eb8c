"""The `deepspeed` launcher: DeepSpeed's `--no_ssh` form (0.14.5 and later), on every node."""

from collections.abc import Sequence

from runner.launchers.base import SHIM, Share, blank_launches, process
from runner.node.protocol import LaunchPlan


def plan(shares: Sequence[Share]) -> list[LaunchPlan]:
    launches = blank_launches(shares)
    for node_rank, launch in enumerate(launches):
        options = [
            "--no_ssh",
            "--hostfile={run_dir}/hostfile",
            f"--node_rank={node_rank}",
            f"--master_addr={shares[0].node.address}",
            "--master_port={master_port}",
            "--no_python",
            "--no_local_rank",
        ]
        # It would read the job's devices as a filter on the hostfile. The shim sets them again.
        unset = ("env", "-u", "CUDA_VISIBLE_DEVICES")
        launch["launchers"] = [process(*unset, "deepspeed", *options, *SHIM)]
    return launches
