"""The `saecli` command. Each command imports its library only when it runs, to keep --help fast."""

import sys
import traceback
from typing import Annotated

import typer

from cil_export.common.errors import InputError
from saecli.cli import (
    apply,
    attack,
    audit,
    demo,
    evaluate,
    export,
    inspect,
    report,
    sweep,
    train_cil,
)
from saecli.cli.console import show
from saecli.cli.results import BAD_INPUT, CRASH
from saecli.report.terminal import line

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit codes: 0 done, 1 gate failed, 2 bad input, 3 inconclusive, 4 unexpected error.",
)
for command in (
    demo.demo,
    audit.audit,
    train_cil.train_cil,
    export.export,
    attack.attack,
    evaluate.evaluate,
    sweep.sweep,
    inspect.inspect,
    report.report,
    apply.apply,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        show(line(f"saecli {version('saecli')}"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Does one adversarial perturbation still work after a classifier learns more classes?"""


def main(arguments: list[str] | None = None) -> None:
    # A log in a narrower encoding than UTF-8 must not turn "ε" into a crash.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(arguments, prog_name="saecli")
    except InputError as error:
        show(line(f"Error: {error}", "red"), stderr=True)
        sys.exit(BAD_INPUT)
    except Exception:
        traceback.print_exc()
        show(
            line("This is an unexpected error, not a verdict. Please report it.", "red"),
            stderr=True,
        )
        sys.exit(CRASH)
