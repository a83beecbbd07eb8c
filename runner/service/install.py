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


def has_home(backend: Backend) -> bool:
    """Whether the stack has a gateway or a head on AWS. It asks nobody."""
    aws = on_aws(backend)
    return bool(aws and aws.output.aws and (aws.output.aws.access == "gateway" or aws.head))


async def install(client: ClusterClient) -> str:
    """Starts this version of the controller there, unless it runs already. Returns the machine.

    A controller that is running is left as it is until its successor is known to work.
    """
    backend = client.backend
    elsewhere = f"run `controller {backend.flags}` on a machine that stays on."
    if (aws := on_aws(backend)) is None:
        raise BadInput(
            f"The controller can be installed only on an AWS stack, which {backend.name} is not.",
            f"Instead, {elsewhere}",
        )
    if not has_home(backend):
        raise BadInput(
            f"There is neither a gateway nor a head in {backend.name} to run the controller on.",
            f"Name a small pool as `head` and run `up {backend.flags}`, or {elsewhere}",
        )
    node = await _home(aws)
    await client.ready([node])
    client.progress.waiting(f"Installing the controller on {node.name}")
    try:
        sent = await asyncio.to_thread(lambda: bundle.pack(bundle.files()))
        words = [sent.version, aws.aws.region, aws.identity]
        status, said = await _run(client, node, words, sent.archive)
    finally:
        client.progress.waiting(None)
    if status:
        tail = "\n".join(f"  {line}" for line in said.strip().splitlines()[-15:])
        fix = f"Fix that and run `controller {backend.flags} --install`, or {elsewhere}"
        if status == _NO_ACCESS:
            fix = (
                f"Run `up {backend.flags}`. A machine keeps the role that it started with, so if "
                f"{node.instance_id} lacks {Names(aws.identity).controller_role}, give it "
                "that instance profile or replace it. With `iam.instance_profile`, add the "
                "rights in docs/unattended.md."
            )
        raise ClusterError(f"The controller could not be installed on {node.name}:\n{tail}", fix)
    return node.name


async def _home(backend: "AwsBackend") -> Node:
    if backend.aws.access == "gateway":
        node, what = (await backend.listing()).gateway, "gateway"
    else:
        heads = (each for each in await backend.nodes() if each.pool == backend.head)
        node, what = next(heads, None), f"head (pool '{backend.head}')"
    if node is None or node.state == "leaving":
        await backend.capacity.check_deadline()
        raise ClusterError(
            f"The {what} of {backend.name} is not running, so the controller has no machine.",
            f"Run `up {backend.flags}`.",
        )
    return node


async def _run(
    client: ClusterClient, node: Node, words: list[str], archive: bytes
) -> tuple[int, str]:
    command = shlex.join(["exec", "bash", "--norc", "-c", _UNPACK, "muster", *words])
    try:
        async with (
            asyncio.timeout(_INSTALLED_WITHIN),
            client.connections.session(node, command) as session,
        ):
            out, errors = await session.communicate(archive)
    except TimeoutError:
        return 124, f"It had not finished after {_INSTALLED_WITHIN // 60} minutes."
    except broken():
        return 125, "The connection was lost."
    if session.returncode is None:
        return 125, "The connection was lost."
    return session.returncode, (out + errors).decode(errors="replace")
