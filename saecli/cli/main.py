"""The `saecli` command. Each command imports its library only when it runs, to keep --help fast."""

import sys
import traceback
from contextlib import suppress
from typing import Annotated

import typer

from cil_export.common.errors import as_input_error
from saecli.cli import (
    apply,
    attack,
    audit,
    demo,
    evaluate,
    export,
    init,
    inspect,
    report,
    retrain,
    sweep,
    train_cil,
)
from saecli.cli.console import show
from saecli.cli.flags import as_command
from saecli.cli.help import Command, Group
from saecli.cli.results import BAD_INPUT, CRASH
from saecli.cli.streams import forgiving_streams
from saecli.common import VERSION
from saecli.report.terminal import line

app = typer.Typer(
    cls=Group,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit codes: 0 done, 1 gate failed, 2 bad input, 3 inconclusive, 4 unexpected error.",
)
for command in (
    demo.demo,
    init.init,
    audit.audit,
    retrain.harden,
    retrain.update,
    train_cil.train_cil,
    export.export,
    attack.attack,
    evaluate.evaluate,
    sweep.sweep,
    inspect.inspect,
    report.report,
    apply.apply,
):
    app.command(cls=Command)(as_command(command, reads_config=command is not init.init))


def _print_version(wanted: bool) -> None:
    if wanted:
        show(line(f"saecli {VERSION}"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Does one adversarial perturbation still work after a classifier learns more classes?

    To gate your releases in CI on that, begin with init, and then audit.
    """


def main(arguments: list[str] | None = None) -> None:
    try:
        with forgiving_streams():
            app(arguments, prog_name="saecli")
    except Exception as error:
        known = as_input_error(error)
        text = "This is an unexpected error, not a verdict. Please report it."
        with suppress(OSError), forgiving_streams():  # even if stderr is what failed
            if not known:
                traceback.print_exc()
            show(line(f"Error: {known}" if known else text, "red"), stderr=True)
        sys.exit(BAD_INPUT if known else CRASH)
