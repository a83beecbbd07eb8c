"""`plan`: what `up` would make, and at what price. It writes nothing."""

import asyncio
import os
import re
from contextlib import suppress
from pathlib import Path

from infra.model.config import NAMESPACE
from infra.model.errors import BadInput
from infra.model.paths import PathLike
from infra.model.plan import LocalPlan, Plan
from runner.backends.select import provisioner_for
from runner.pulumi_cli.config import Config, StackSettings, namespaced
from runner.pulumi_cli.operations import StackState
from runner.pulumi_cli.project import PulumiProject


async def plan(
    stack: str | None, config: Config | PathLike | None, project_dir: PathLike | None
) -> Plan | LocalPlan:
    """Plans a stack. A `config` with no `stack` is planned as a new one, and needs no Pulumi."""
    settings, state, name = None, None, "new"
    if isinstance(config, str | os.PathLike):
        settings = StackSettings.of_file(Path(config))
        name = named[1] if (named := re.fullmatch(r"Pulumi\.(.+)", Path(config).stem)) else name
        config = settings.values
    if stack is None and config is not None:
        settings = settings or StackSettings.parse(namespaced(config), "The config")
        project_name = NAMESPACE
        with suppress(BadInput):
            project_name = PulumiProject(project_dir).name
    else:
        project = PulumiProject(project_dir)
        project_name, name = project.name, await asyncio.to_thread(project.named, stack)
        settings = await asyncio.to_thread(StackSettings.of_stack, project, name, config)
        state = await asyncio.to_thread(StackState.find, project, name)
    return await provisioner_for(settings, project_name, name, state).plan()
