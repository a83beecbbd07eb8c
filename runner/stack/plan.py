"""What `up` would make, and at what price. It writes nothing."""

import asyncio
import os
import re
from pathlib import Path
from typing import Literal

from infra.model.config import NAMESPACE, StackConfig
from infra.model.errors import BadInput
from infra.model.hardware import Interface
from infra.model.paths import PathLike
from infra.model.plan import Plan
from infra.model.record import Record
from runner.pulumi_cli.config import Config, StackSettings, namespaced
from runner.pulumi_cli.operations import StackState
from runner.pulumi_cli.project import PulumiProject, short_name


class LocalPool(Record):
    nodes: int
    min_nodes: int
    max_nodes: int
    accelerators: int = 0
    interfaces: tuple[Interface, ...] = ()


class LocalPlan(Record):
    """The fields of a `Plan` that mean something on this machine."""

    version: int = 1
    stack: str
    access: Literal["local"] = "local"
    pools: dict[str, LocalPool]
    hourly_usd: float = 0.0
    full_hourly_usd: float = 0.0
    warnings: tuple[str, ...] = ()


def local_plan(config: StackConfig, stack: str) -> LocalPlan:
    pools = {
        name: LocalPool(nodes=pool.nodes, min_nodes=pool.min_nodes, max_nodes=pool.maximum)
        for name, pool in sorted(config.pools.items())
    }
    return LocalPlan(stack=stack, pools=pools)


async def plan(
    stack: str | None, config: Config | PathLike | None, project_dir: PathLike | None
) -> Plan | LocalPlan:
    """A `config` with no `stack` is planned as a new stack, and needs no Pulumi."""
    settings, state, name = None, None, "new"
    if isinstance(config, str | os.PathLike):
        settings = StackSettings.of_file(Path(config))
        name = named[1] if (named := re.fullmatch(r"Pulumi\.(.+)", Path(config).stem)) else name
        config = settings.values
    if stack is None and config is not None:
        settings = settings or StackSettings.parse(namespaced(config), "The config")
        project_name = _project_name(project_dir)
    else:
        project = PulumiProject(project_dir)
        project_name, name = project.name, await asyncio.to_thread(project.named, stack)
        settings = await asyncio.to_thread(StackSettings.of_stack, project, name, config)
        state = await asyncio.to_thread(StackState.find, project, name)
    if settings.config.backend == "local":
        return local_plan(settings.config, short_name(name))
    from runner.backends.aws.provision import AwsStack

    return await AwsStack(settings, project_name, name, state).plan()


def _project_name(project_dir: PathLike | None) -> str:
    try:
        return PulumiProject(project_dir).name
    except BadInput:
        return NAMESPACE
