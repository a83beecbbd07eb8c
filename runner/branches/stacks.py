"""Planning, making and removing a stack that comes from a template."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from infra.bootstrap import mark
from infra.bootstrap.mark import Mark
from infra.model.errors import BadInput, MusterError
from infra.model.paths import PathLike
from runner.backends.select import live_deadline
from runner.branches import files
from runner.branches.names import looks_like_a_branchs, stack_name
from runner.branches.templates import DerivedStack, Recipe, derive
from runner.cluster.blocking import Cluster
from runner.progress import Progress
from runner.pulumi_cli.config import read_document, write_document
from runner.pulumi_cli.operations import StackState
from runner.pulumi_cli.project import PulumiProject
from runner.stack.access import Span

if TYPE_CHECKING:
    from infra.model.plan import Plan
    from runner.domain.local_plan import LocalPlan
    from runner.domain.results import Teardown


def plan(recipe: Recipe, *, project_dir: PathLike | None = None) -> "Plan | LocalPlan":
    """What `up` would make and cost. It makes nothing."""
    project = PulumiProject(project_dir)
    state = StackState.find(project, recipe.name)
    values = derive(project, recipe, state).values
    files.restore_secrets_settings(project, recipe.name, state)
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
    files.restore_secrets_settings(project, name, state)
    if _has_expired(state):
        progress.note(f"Stack '{name}' has expired, so it is made anew.")
        _remove(project, name, True, progress)
        state, derived = None, derive(project, recipe, None)
    if state and state.cluster and derived.config.allow_from is None:
        _let_the_caller_in(project, name, derived, progress)
    try:
        if state is None:
            _create(project, name, derived.secrets_provider)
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
) -> "Teardown | None":
    """Destroys a branch's stack, and removes it from Pulumi. None if the branch has no stack."""
    project, name = PulumiProject(project_dir), stack_name(branch)
    if (state := StackState.find(project, name)) is None:
        return None
    if state.ids and not mark.in_state(state.resources):
        raise BadInput(
            f"Stack '{name}' was not made by --branch.",
            f"Run `down --stack {name}` if it is to go.",
        )
    files.restore_secrets_settings(project, name, state)
    return _remove(project, name, force, progress or Progress())


def branch_of(stack: str, *, project_dir: PathLike | None = None) -> str | None:
    """The branch that a stack was made for, if it was."""
    state = (
        StackState.find(PulumiProject(project_dir), stack) if looks_like_a_branchs(stack) else None
    )
    found = mark.in_state(state.resources) if state else None
    return found.branch if found and stack_name(found.branch) == stack else None


def deadline_of(state: StackState, found: Mark) -> datetime:
    return live_deadline(state) or datetime.fromtimestamp(found.created + found.ttl, UTC)


def _has_expired(state: StackState | None) -> bool:
    if state and (found := mark.in_state(state.resources)):
        return deadline_of(state, found).timestamp() <= time.time()
    return False


def _let_the_caller_in(
    project: PulumiProject, name: str, derived: DerivedStack, progress: Progress
) -> None:
    """SSH is open to whoever made the stack, and each run of CI has another address."""
    if derived.config.access != "private":
        with Cluster.from_stack(name, project_dir=project.root, progress=progress) as cluster:
            cluster.allow(duration="6h")


def _create(project: PulumiProject, name: str, secrets_provider: str | None) -> None:
    project.stack_file(name).unlink(missing_ok=True)  # an earlier stack's, with its key
    project.create_stack(name, secrets_provider)


def _write(project: PulumiProject, recipe: Recipe, derived: DerivedStack) -> None:
    """`Cluster.up` writes the rest. What the template has lost since the last time goes here."""
    origin = {key: each for key, each in derived.values.items() if not key.startswith("muster:")}
    document = read_document(project, recipe.name)
    write_document(project, recipe.name, document | {"config": origin})
    for key in derived.secret_keys:
        project.run("config", "cp", key, f"--dest={recipe.name}", stack=recipe.template)


def _remove(project: PulumiProject, name: str, force: bool, progress: Progress) -> "Teardown":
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
