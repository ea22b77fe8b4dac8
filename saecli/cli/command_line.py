"""A command as it could be typed again."""

import shlex
from collections.abc import Collection
from typing import Any

from typer import Context

from saecli.cli.config import parameters_by_key
from saecli.cli.options import is_typed

OUTPUTS = "out", "json", "html", "junit", "markdown"


def settings_in_force(context: Context) -> str:
    """This command, with what it took from saecli.toml spelled out."""
    return _spelled(context, context.info_name or "", context.params)


def suggested(context: Context, name: str, without: Collection[str] = (), **changes: Any) -> str:
    """A command that takes this one's typed flags, where it has them. The file's go unsaid."""
    typed = {key: value for key, value in context.params.items() if is_typed(context, key)}
    return _spelled(context, name, {k: v for k, v in typed.items() if k not in without} | changes)


def _spelled(context: Context, name: str, values: dict[str, Any]) -> str:
    words = ["saecli", name]
    parameters = {entry.name: entry for entry in parameters_by_key(context)[name].values()}
    for parameter in sorted(parameters.values(), key=lambda entry: entry.opts[0].startswith("-")):
        value = values.get(parameter.name)
        is_default = str(value) == str(parameter.default) and not is_typed(context, parameter.name)
        if value in (None, (), []) or is_default:
            continue
        if isinstance(value, bool):
            words += parameter.opts[:1] if value else parameter.secondary_opts[:1]
            continue
        flag = parameter.opts[:1] if parameter.opts[0].startswith("-") else []
        for each in value if isinstance(value, list | tuple) else [value]:
            words += [*flag, str(each)]
    if context.params.get("config"):
        words += ["--config", str(context.params["config"])]
    return shlex.join(words)
