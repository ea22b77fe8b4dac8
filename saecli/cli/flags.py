"""From a function that takes its flags as one object to a command that typer can run."""

import inspect
from collections.abc import Callable
from copy import copy
from functools import wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from typer import Context

from saecli.cli.config import config_option
from saecli.cli.help import HELP_ALL


def as_command(function: Callable[[Context, Any], None], reads_config: bool) -> Any:
    """Each annotated attribute of its `flags` class, and of that one's bases, is a parameter."""
    group = function.__annotations__["flags"]
    types = {
        name: own for base in group.__mro__ for name, own in inspect.get_annotations(base).items()
    }
    declared = {name: copy(getattr(group, name)) for name in types}
    if reads_config:
        declared["config"], types["config"] = config_option(types), Path | None
    declared["help_all"], types["help_all"] = HELP_ALL, bool
    for name, option in declared.items():
        if option.default is False:  # or typer would add a --no-… for it
            option.param_decls = [f"--{name.replace('_', '-')}"]

    @wraps(function)
    def command(context: Context, **values: Any) -> None:
        function(context, SimpleNamespace(**values))

    command.__annotations__ = types = {"context": Context} | types
    kind, required = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.empty
    parameters = [
        inspect.Parameter(name, kind, default=declared.get(name, required), annotation=annotation)
        for name, annotation in types.items()
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command
