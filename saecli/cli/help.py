"""--help shows the options that most people need, and --help-all the rest as well."""

from typing import Any

from typer import Exit
from typer.core import TyperCommand, TyperOption

_ALL = "saecli.help_all"
MOST_SHOWN = 20


def _show_all(context: Any, parameter: Any, is_wanted: bool) -> None:
    if is_wanted:
        context.meta[_ALL] = True
        context.get_help()
        raise Exit


class ShortHelp(TyperCommand):
    """An option that names a panel is one of the rest, if the command has many."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.is_short = len(self.params) >= MOST_SHOWN
        help_all = TyperOption(
            param_decls=["--help-all"],
            help="Show every option.",
            is_flag=True,
            is_eager=True,
            expose_value=False,
            hidden=not self.is_short,
            callback=_show_all,
        )
        self.params.append(help_all)

    def format_help(self, context: Any, formatter: Any) -> None:
        for parameter in self.params:
            if isinstance(parameter, TyperOption) and parameter.rich_help_panel:
                parameter.hidden = self.is_short and not context.meta.get(_ALL)
        super().format_help(context, formatter)
