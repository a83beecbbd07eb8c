"""Refuses a flag that takes one value and is given two, of which click would keep the last."""

import copy

import click


class CheckingGroup(click.Group):
    """A group whose commands refuse such a flag."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _check(command, rest, ctx)
        return name, command, rest


def _check(command: click.Command, words: list[str], parent: click.Context) -> None:
    gathering = copy.copy(command)
    gathering.params = [copy.copy(each) for each in command.params]
    single = [
        each
        for each in gathering.params
        if isinstance(each, click.Option) and not (each.multiple or each.is_flag)
    ]
    for option in single:
        option.multiple = True
    context = click.Context(gathering, parent, resilient_parsing=True, **command.context_settings)
    given = gathering.make_parser(context).parse_args(list(words))[0]
    for option in single:
        if isinstance(values := given.get(option.name or ""), list) and len(set(values)) > 1:
            raise click.UsageError(
                f"{option.opts[0]} is given twice, with different values. Give it once."
            )
