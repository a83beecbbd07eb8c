"""Derives a stack's config from a template stack's, without writing anything."""

import time
from dataclasses import dataclass
from typing import Any

from infra.bootstrap import mark
from infra.bootstrap.mark import Mark
from infra.model.config import NAMESPACE, StackConfig, find_secure
from infra.model.errors import BadInput, suggest
from runner.branches.names import stack_name
from runner.pulumi_cli.config import StackSettings, read_document, values_in
from runner.pulumi_cli.operations import StackState
from runner.pulumi_cli.project import PulumiProject, check_name, short_name
from runner.stack.access import Span, seconds_in

DEFAULT_TTL = 4 * 3600.0
_ORIGIN = "muster-origin:"
_TEMPLATE_KEY = f"{_ORIGIN}template"


@dataclass(frozen=True)
class Recipe:
    """A stack to make from `template`: the one named `stack`, or the one for `branch`."""

    template: str
    stack: str | None = None
    branch: str | None = None
    ttl: Span | None = None
    """In place of the template's. A branch stack with neither gets four hours."""
    network: str | None = None
    """A VPC to share, in place of a new one for each stack."""
    secrets_provider: str | None = None
    """For a new stack, in place of the template's."""

    @property
    def name(self) -> str:
        if (self.stack is None) == (self.branch is None):
            raise BadInput(
                "A stack made from a template needs one name.",
                "Give either --stack NAME or --branch BRANCH.",
            )
        return check_name(self.stack) if self.stack is not None else stack_name(self.branch or "")


@dataclass(frozen=True)
class DerivedStack:
    """The config that a recipe gives, ready to be written to the new stack's file."""

    values: dict[str, Any]
    """With their namespaces."""
    config: StackConfig
    secret_keys: list[str]
    """Those that only Pulumi can copy, since each stack has a key of its own."""
    secrets_provider: str | None


def derive(project: PulumiProject, recipe: Recipe, state: StackState | None) -> DerivedStack:
    """Applies the recipe to its template. `state` is the target stack's, if that exists."""
    file = project.stack_file(check_name(recipe.template))
    if not file.exists():
        raise BadInput(
            f"There is no {file.name} to make a stack from.",
            suggest(recipe.template, project.stacks_with_files()),
        )
    earlier = _check_target(project, recipe, state)
    values = values_in(file)
    others = (key for key in values if not key.startswith(f"{NAMESPACE}:"))
    secret = [key for key in others if find_secure(values[key], key)]
    plain = {k: v for k, v in values.items() if k not in secret and not k.startswith(_ORIGIN)}
    config = _adjusted(StackSettings.parse(plain, file.name).config, recipe)
    values = {key: value for key, value in plain.items() if not key.startswith(f"{NAMESPACE}:")}
    values |= {f"{NAMESPACE}:{key}": value for key, value in config.given().items()}
    values[_TEMPLATE_KEY] = recipe.template
    if recipe.branch is not None:
        created = earlier.created if earlier else round(time.time())
        values[mark.CONFIG_KEY] = Mark(recipe.branch, created, config.ttl or DEFAULT_TTL).text
    inherited = read_document(project, recipe.template).get("secretsprovider")
    return DerivedStack(values, config, secret, recipe.secrets_provider or inherited)


def _adjusted(config: StackConfig, recipe: Recipe) -> StackConfig:
    keys = config.given()
    if recipe.ttl is not None:
        keys["ttl"] = f"{seconds_in(recipe.ttl, least=1):.0f}s"
    elif recipe.branch is not None and config.ttl is None:
        keys["ttl"] = f"{DEFAULT_TTL:.0f}s"
    if recipe.network is not None and config.backend == "aws":
        if config.uses_existing_vpc and config.network.vpc_id != recipe.network:
            raise BadInput(
                f"Stack '{recipe.template}' already names the network that its copies share.",
                "Leave out --network (MUSTER_NETWORK in CI), or the template's own.",
            )
        network = {k: v for k, v in (keys.get("network") or {}).items() if k != "cidr"}
        keys["network"] = network | {"vpc_id": recipe.network}
    return StackConfig.parse(keys, f"The config from '{recipe.template}'")


def _check_target(project: PulumiProject, recipe: Recipe, state: StackState | None) -> Mark | None:
    """Refuses to take over a stack that was made in another way. Returns the mark that it has."""
    name = recipe.name
    if short_name(name) == short_name(recipe.template):
        raise BadInput(f"Stack '{name}' cannot be its own template.", "Leave out --from.")
    own = read_document(project, name).get("config") or {}
    if own and _TEMPLATE_KEY not in own:
        raise BadInput(
            f"{project.stack_file(name).name} has a config of its own, which --from would replace.",
            "Choose another name, or delete that file.",
        )
    found = mark.in_state(state.resources) if state else None
    if found and found.branch != recipe.branch:
        raise BadInput(f"Stack '{name}' belongs to branch {found.branch!r}.", "Use --branch.")
    if recipe.branch is not None and not found and state and state.ids:
        raise BadInput(
            f"Stack '{name}' is in use, and --branch did not make it.",
            f"Run `down --stack {name}` first.",
        )
    return found
