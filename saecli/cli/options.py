"""Declaring options, and the step from flags to settings."""

from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from typer import Argument, Context, Option

from cil_export.common.errors import InputError
from saecli.attacks.settings import DEFAULT_POOD

Settings = TypeVar("Settings", bound=BaseModel)
WORK = "Where the work runs and is kept"
ATTACKS = "The attacks"
IMAGES = "The test images"


def option(
    help: str, default: Any = None, panel: str | None = None, names: Sequence[str] = (), **more: Any
) -> Any:
    """One with a `panel` is left to --help-all. With the default `...`, it is required."""
    return Option(default, *names, help=help, rich_help_panel=panel, case_sensitive=False, **more)


def switch(help: str, panel: str | None = None, **more: Any) -> Any:
    return option(help, False, panel, **more)


def several(help: str, metavar: str, panel: str | None = None) -> Any:
    return option(f"{help} Repeat it, or use commas.", metavar=metavar, panel=panel)


def argument(help: str, default: Any = None, **more: Any) -> Any:
    return Argument(default, help=help, **more)


RUN = option("The run folder. By default ./sae-run.", metavar="DIR", panel=WORK)
DEVICE = option("auto takes CUDA if there is a GPU.", "auto", WORK)
PRESET = option("By default paper on CUDA and quick on a CPU.", panel=WORK)
DATASET = option(
    "A path, cifar100, cifar10, tiny-imagenet, or imagenet100:FOLDER.", metavar="SOURCE"
)
POOD = option(
    f"Public images of other classes, for the attacker. By default {DEFAULT_POOD}.",
    metavar="SOURCE",
)
LABELS = option("Class names in the order of the outputs.", metavar="FILE")
LIMIT = option("Use a seeded sample of this many images.", min=1, metavar="N")
HTML = option("Write a self-contained HTML page.", metavar="FILE")
DELTA_RANGE = option("The pixel range that δ is stored for.", "0,1")


def is_typed(context: Context, name: str) -> bool:
    """On the command line, and not taken from a file or a default."""
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def split(texts: list[str] | None) -> list[str]:
    return [part.strip().lower() for text in texts or [] for part in text.split(",")]


def settings_from(kind: type[Settings], context: Context, **values: Any) -> Settings:
    """Each field takes the flag of the same name, unless `values` has it."""
    flags = {name: context.params.get(name) for name in kind.model_fields} | values
    try:
        return kind(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        text = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if problem["loc"] and not text.startswith("--"):
            text = f"--{str(problem['loc'][0]).replace('_', '-')}: {text}"
        raise InputError(f"{text[0].upper()}{text[1:]}.") from error
