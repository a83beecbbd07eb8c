"""Planning, making and removing a stack that comes from a template."""

import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from infra.bootstrap import mark
from infra.bootstrap.mark import Mark
from infra.model.errors import BadInput, MusterError
from infra.model.paths import PathLike
from infra.model.plan import LocalPlan, Plan
from runner.backends.select import live_deadline
from runner.branches.names import is_branch_stack_name, stack_name
from runner.branches.templates import DerivedStack, Recipe, derive
from runner.cluster.blocking import Cluster
from runner.domain.results import Teardown
from runner.progress import Progress
from runner.pulumi_cli.config import SECRETS_KEYS, read_document, write_document
from runner.pulumi_cli.operations import StackState
from runner.pulumi_cli.project import PulumiProject
from runner.stack.access import Span


def plan(recipe: Recipe, *, project_dir: PathLike | None = None) -> Plan | LocalPlan:
    """What `up` would make and cost. It makes nothing."""
    project = PulumiProject(project_dir)
    state = StackState.find(project, recipe.name)
    values = derive(project, recipe, state).values
    _restore_secrets_settings(project, recipe.name, state)
    if _has_expired(state):  # `up` will start it afresh
        return Cluster.plan(None, values, project_dir=project.root)
    return Cluster.plan(recipe.name, values, project_dir=project.root)


def up(
    recipe: Recipe,
    *,
    wait: Span | None = None,
    project_dir: PathLike | None = None,
    progress: Progress | None = None,
) -> Cluster:
    """Makes the stack, or brings it into line with its template, and returns it booted."""
    project, name, progress = PulumiProject(project_dir), recipe.name, progress or Progress()
    state = StackState.find(project, name)
    derived = derive(project, recipe, state)
    _restore_secrets_settings(project, name, state)
    if _has_expired(state):
        progress.note(f"Stack '{name}' has expired, so it is made anew.")
        _remove(project, name, True, progress)
        state, derived = None, derive(project, recipe, None)
    config = derived.config
    if state and state.cluster and config.allow_from is None and config.access != "private":
        # SSH is open to whoever made the stack, and each run of CI has another address.
        with Cluster.from_stack(name, project_dir=project.root, progress=progress) as cluster:
            cluster.allow(duration="6h")
    try:
        if state is None:
            project.stack_file(name).unlink(missing_ok=True)  # an earlier stack's, with its key
            project.create_stack(name, derived.secrets_provider)
        _write(project, recipe, derived)
        return Cluster.up(
            name, derived.values, wait=wait, project_dir=project.root, progress=progress
        )
    except BaseException:
        if state is None:
            _remove_if_empty(project, name)
        raise


def down(
    branch: str,
    *,
    force: bool = False,
    project_dir: PathLike | None = None,
    progress: Progress | None = None,
) -> Teardown | None:
    """Destroys a branch's stack, and removes it from Pulumi. None if the branch has no stack."""
    project, name = PulumiProject(project_dir), stack_name(branch)
    if (state := StackState.find(project, name)) is None:
        return None
    if state.ids and not mark.in_state(state.resources):
        raise BadInput(
            f"Stack '{name}' was not made by --branch.",
            f"Run `down --stack {name}` if it is to go.",
        )
    _restore_secrets_settings(project, name, state)
    return _remove(project, name, force, progress or Progress())


def branch_of(stack: str, *, project_dir: PathLike | None = None) -> str | None:
    """The branch that a stack was made for, if it was."""
    if not is_branch_stack_name(stack):
        return None
    found = own_mark(stack, StackState.find(PulumiProject(project_dir), stack))
    return found.branch if found else None


def own_mark(stack: str, state: StackState | None) -> Mark | None:
    """The stack's branch mark, unless a copied file carried it here from another stack."""
    found = mark.in_state(state.resources) if state else None
    return found if found and stack_name(found.branch) == stack else None


def deadline_of(state: StackState, found: Mark) -> datetime:
    return live_deadline(state) or datetime.fromtimestamp(found.created + found.ttl, UTC)


def _has_expired(state: StackState | None) -> bool:
    if state and (found := mark.in_state(state.resources)):
        return deadline_of(state, found).timestamp() <= time.time()
    return False


def _write(project: PulumiProject, recipe: Recipe, derived: DerivedStack) -> None:
    """Resets the stack's file, dropping keys the template has lost. `Cluster.up` adds the rest."""
    origin = {key: each for key, each in derived.values.items() if not key.startswith("muster:")}
    document = read_document(project, recipe.name)
    write_document(project, recipe.name, document | {"config": origin})
    for key in derived.secret_keys:
        project.run("config", "cp", key, f"--dest={recipe.name}", stack=recipe.template)


def _remove(project: PulumiProject, name: str, force: bool, progress: Progress) -> Teardown:
    done = Cluster.down(name, force=force, project_dir=project.root, progress=progress)
    project.remove_stack(name)
    project.stack_file(name).unlink(missing_ok=True)
    return done


def _remove_if_empty(project: PulumiProject, name: str) -> None:
    with suppress(MusterError):
        state = StackState.find(project, name)
        if state and (state.ids or state.interrupted):
            return
        if state:
            project.remove_stack(name, force=True)
        project.stack_file(name).unlink(missing_ok=True)


def secrets_settings(deployment: Mapping[str, Any]) -> dict[str, str]:
    """What a stack's file must say for Pulumi to use the key that its state is encrypted with."""
    provider = deployment.get("secrets_providers") or {}
    state = provider.get("state") or {}
    if provider.get("type") == "cloud":
        return {"secretsprovider": state["url"], "encryptedkey": state["encryptedkey"]}
    return {"encryptionsalt": state["salt"]} if provider.get("type") == "passphrase" else {}


def _restore_secrets_settings(project: PulumiProject, stack: str, state: StackState | None) -> None:
    """Copies the secrets settings from the stack's state to its file, which a checkout may lack.

    Without them Pulumi would ask for a passphrase, even of a stack that uses KMS.
    """
    document = read_document(project, stack)
    wanted = secrets_settings(state.deployment) if state else {}
    if wanted and wanted != {key: document[key] for key in SECRETS_KEYS if key in document}:
        rest = {key: value for key, value in document.items() if key not in SECRETS_KEYS}
        write_document(project, stack, wanted | rest)
