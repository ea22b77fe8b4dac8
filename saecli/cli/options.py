"""Declaring options, and the step from flags to settings."""

import dataclasses
import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError
from typer import Context, Option

from cil_export.common.errors import InputError
from cil_export.common.settings import DeviceChoice, Preset

Settings = TypeVar("Settings", bound=BaseModel)
WORK = "Where the work runs and is kept"
ATTACKS = "The attacks"
IMAGES = "The test images"


def option(help: str, *names: str, panel: str | None = None, **more: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=panel, case_sensitive=False, **more)


def several(help: str, metavar: str, panel: str | None = None) -> Any:
    return option(f"{help} Repeat it, or use commas.", metavar=metavar, panel=panel)


Run = Annotated[
    Path | None, option("The run folder. By default ./sae-run.", metavar="DIR", panel=WORK)
]
Device = Annotated[DeviceChoice, option("auto takes CUDA if there is a GPU.", panel=WORK)]
PresetOption = Annotated[
    Preset | None, option("By default paper on CUDA and quick on a CPU.", panel=WORK)
]
Dataset = Annotated[
    str | None,
    option("A path, cifar100, cifar10, tiny-imagenet, or imagenet100:FOLDER.", metavar="SOURCE"),
]
Labels = Annotated[Path | None, option("Class names in the order of the outputs.", metavar="FILE")]
Limit = Annotated[
    int | None, option("Use a seeded sample of this many images.", min=1, metavar="N")
]
Html = Annotated[Path | None, option("Write a self-contained HTML page.", "--html", metavar="FILE")]
DeltaRange = Annotated[
    Literal["0,1", "-1,1", "0,255"], option("The pixel range that δ is stored for.")
]


def spreading_flags(command: Callable[..., None]) -> Callable[..., None]:
    """A command's `flags` parameter is a dataclass, and each of its fields becomes an option."""
    parameters = dict(inspect.signature(command).parameters)
    if (group := parameters.pop("flags", None)) is None:
        return command
    # In the order of the bases, after the command's own.
    declared = [name for base in group.annotation.__mro__ for name in inspect.get_annotations(base)]
    fields = sorted(dataclasses.fields(group.annotation), key=lambda f: declared.index(f.name))

    @wraps(command)
    def spread(**values: Any) -> None:
        flags = group.annotation(**{field.name: values.pop(field.name) for field in fields})
        command(flags=flags, **values)

    for field in fields:
        default = inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default
        parameters[field.name] = inspect.Parameter(
            field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=field.type
        )
    return with_parameters(spread, list(parameters.values()))


def with_hidden_option(
    command: Callable[..., None], name: str, annotation: Any, default: Any
) -> Callable[..., None]:
    """One that acts through its callback, and that the command never sees."""

    @wraps(command)
    def wrapped(**values: Any) -> None:
        del values[name]
        command(**values)

    added = inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
    return with_parameters(wrapped, [*inspect.signature(command).parameters.values(), added])


def with_parameters(function: Any, parameters: list[inspect.Parameter]) -> Callable[..., None]:
    function.__signature__ = inspect.Signature(parameters)
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return function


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
