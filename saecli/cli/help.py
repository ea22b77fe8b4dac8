"""--help shows the options that most people need, and --help-all the rest as well."""

from typing import Any

from typer import Context, Exit
from typer.core import TyperCommand, TyperGroup, TyperOption

from saecli.cli.options import switch

_ALL = "saecli.help_all"
MOST_SHOWN = 20


def _show_all(context: Context, is_wanted: bool) -> None:
    if is_wanted:
        context.meta[_ALL] = True
        context.get_help()
        raise Exit


HELP_ALL = switch("Show every option.", is_eager=True, callback=_show_all)


class _ShortHelp:
    """An option that names a panel is one of the rest, if the command has many."""

    def format_help(self: Any, context: Any, formatter: Any) -> None:
        is_short = len(self.params) > MOST_SHOWN and not context.meta.get(_ALL)
        parameters: list[Any] = self.get_params(context)
        for parameter in parameters:
            is_option = isinstance(parameter, TyperOption)
            if is_option:
                parameter.hidden = is_short and bool(parameter.rich_help_panel)
            if not is_option or parameter.is_flag:  # typer would show its Python type
                parameter.display_type_rich = lambda ctx: None
        super().format_help(context, formatter)  # type: ignore[misc]


class Command(_ShortHelp, TyperCommand):
    pass


class Group(_ShortHelp, TyperGroup):
    pass
