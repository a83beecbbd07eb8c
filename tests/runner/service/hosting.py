"""Letting a simulated machine host the service, with no systemd, sudo or package index."""

import asyncio
import shutil
import sysconfig
from pathlib import Path

from infra.model.outputs import read_cluster_output
from runner.backends.aws.backend import AwsBackend
from runner.progress import Progress
from runner.remote.client import ClusterClient
from runner.service.install import install
from tests.infra.aws.accounts import account_of
from tests.rig.paths import NODE_PATH


def furnish(cloud):
    """For the machines that start from now on."""
    tools = cloud.folder / "tools"
    tools.mkdir()
    shutil.copy(Path(__file__).with_name("systemctl.sh"), tools / "systemctl")
    (tools / "sudo").write_text('#!/bin/sh\nshift\nexec "$@"\n')
    (tools / "sudo").chmod(0o755)
    # pip finds the libraries on PYTHONPATH, where Pulumi is hidden.
    (tools / "pulumi.py").write_text("raise ImportError('the service has no Pulumi')")
    cloud.node_env |= {
        "PATH": f"{tools}:{NODE_PATH}",
        "PYTHONPATH": f"{tools}:{sysconfig.get_path('purelib')}",
        "PIP_NO_INDEX": "1",
    }


def systemd(machine, name):
    """The stand-in's `calls`, `unit`, `pid` or `journal`."""
    return (machine.home / "systemd" / name).read_text()


def installed(stack):
    outputs = stack.project.outputs(stack.name)

    async def run():
        output = read_cluster_output(outputs["cluster"], stack.name)
        machines = ClusterClient(AwsBackend(output, outputs["ssh_private_key"]), Progress())
        try:
            return await install(machines)
        finally:
            await machines.close()

    with account_of(stack.cloud):
        return asyncio.run(run())
