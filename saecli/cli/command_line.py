"""A command as it could be typed again."""

import shlex
from collections.abc import Collection

from typer import Context


def typed_command(context: Context, name: str = "", only: Collection[str] | None = None) -> str:
    """With `name`, another command, which takes `only` some of this one's arguments."""
    words = ["saecli", name or context.info_name or ""]
    for parameter in context.command.params:
        value = context.params.get(parameter.name or "")
        is_default = value in (None, (), []) or str(value) == str(parameter.default)
        if is_default or (only is not None and parameter.name not in only):
            continue
        if isinstance(value, bool):
            words.append(parameter.opts[0] if value else parameter.secondary_opts[0])
            continue
        flag = parameter.opts[:1] if parameter.opts[0].startswith("-") else []
        for each in value if isinstance(value, list | tuple) else [value]:
            words += [*flag, str(each)]
    return shlex.join(words)
