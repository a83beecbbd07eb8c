"""Putting the controller on a stack's gateway or head."""

import asyncio
import shlex
from typing import TYPE_CHECKING

from infra.model.errors import BadInput, ClusterError
from infra.model.names import Names
from runner.domain.backend import Backend
from runner.domain.node import Node
from runner.domain.status import on_aws
from runner.remote.client import ClusterClient
from runner.remote.errors import broken
from runner.service import bundle

if TYPE_CHECKING:
    from runner.backends.aws.backend import AwsBackend

_INSTALLED_WITHIN = 1800
_NO_ACCESS = 77  # from `python -m runner.service --check`, through install.sh
_UNPACK = (
    'set -e; d=$(mktemp -d); trap \'rm -rf "$d"\' EXIT; tar -xzmf - -C "$d"; '
    'bash "$d/runner/service/install.sh" "$d" "$@" 2>&1'
)


def has_home(source: Backend) -> bool:
    """Whether the stack has a gateway or a head on AWS. It asks nobody."""
    aws = on_aws(source)
    return bool(aws and aws.output.aws and (aws.output.aws.access == "gateway" or aws.head))


async def install(machines: ClusterClient) -> str:
    """Starts this version of the controller there, unless it runs already. Returns the machine.

    A controller that is running is left as it is until its successor is known to work.
    """
    source = machines.source
    elsewhere = f"run `controller {source.flags}` on a machine that stays on."
    if (aws := on_aws(source)) is None:
        raise BadInput(
            f"The controller can be installed only on an AWS stack, which {source.name} is not.",
            f"Instead, {elsewhere}",
        )
    if not has_home(source):
        raise BadInput(
            f"There is neither a gateway nor a head in {source.name} to run the controller on.",
            f"Name a small pool as `head` and run `up {source.flags}`, or {elsewhere}",
        )
    node = await _home(aws)
    await machines.ready([node])
    machines.progress.waiting(f"Installing the controller on {node.name}")
    try:
        sent = await asyncio.to_thread(lambda: bundle.pack(bundle.files()))
        words = [sent.version, aws.aws.region, aws.identity]
        status, said = await _run(machines, node, words, sent.archive)
    finally:
        machines.progress.waiting(None)
    if status:
        tail = "\n".join(f"  {line}" for line in said.strip().splitlines()[-15:])
        fix = f"Fix that and run `controller {source.flags} --install`, or {elsewhere}"
        if status == _NO_ACCESS:
            fix = (
                f"Run `up {source.flags}`. A machine keeps the role that it started with, so if "
                f"{node.instance_id} lacks {Names(aws.identity).controller_role}, give it "
                "that instance profile or replace it. With `iam.instance_profile`, add the "
                "rights in docs/unattended.md."
            )
        raise ClusterError(f"The controller could not be installed on {node.name}:\n{tail}", fix)
    return node.name


async def _home(source: "AwsBackend") -> Node:
    if source.aws.access == "gateway":
        node, what = (await source.listing()).gateway, "gateway"
    else:
        heads = (each for each in await source.nodes() if each.pool == source.head)
        node, what = next(heads, None), f"head (pool '{source.head}')"
    if node is None or node.state == "leaving":
        await source.capacity.check_deadline()
        raise ClusterError(
            f"The {what} of {source.name} is not running, so the controller has no machine.",
            f"Run `up {source.flags}`.",
        )
    return node


async def _run(
    machines: ClusterClient, node: Node, words: list[str], archive: bytes
) -> tuple[int, str]:
    command = shlex.join(["exec", "bash", "--norc", "-c", _UNPACK, "muster", *words])
    try:
        async with (
            asyncio.timeout(_INSTALLED_WITHIN),
            machines.connections.session(node, command) as session,
        ):
            out, errors = await session.communicate(archive)
    except TimeoutError:
        return 124, f"It had not finished after {_INSTALLED_WITHIN // 60} minutes."
    except broken():
        return 125, "The connection was lost."
    if session.returncode is None:
        return 125, "The connection was lost."
    return session.returncode, (out + errors).decode(errors="replace")
