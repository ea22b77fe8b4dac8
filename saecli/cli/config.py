"""Settings from saecli.toml. They become the flags' defaults, so a flag overrides them."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from typer import Context

from cil_export.common.errors import InputError, reading
from saecli.cli.console import show
from saecli.cli.options import WORK, option
from saecli.common.inputs import read_text
from saecli.encoders.specs import portable_clip
from saecli.judge.gate import WITHOUT_FORGETTING
from saecli.report.terminal import line

DEFAULT_FILE = Path("saecli.toml")
# Each means something else in another command.
TABLE_ONLY = {"out", "steps", "method", "batch-size", "baseline", "defense", "option", "backbone"}
# What harden and update don't take from [audit], and what they call otherwise.
_AUDITS_OWN = {"out", "json", "html", "junit", "markdown"}
_IN_RETRAINING = {"steps": "attack-steps"}
FOR_RETRAINING = "retraining"  # where those two are told of the file, and of [audit]'s out
AUDITS = "audit's limits"  # and of the audit's own limits on forgetting


def config_option(types: Mapping[str, Any]) -> Any:
    """--config, for a command whose parameters have those types."""
    paths = {name for name, annotation in types.items() if _holds_paths(annotation)}

    def take_defaults(context: Context, given: Path | None) -> Path | None:
        if given or DEFAULT_FILE.exists():
            context.default_map = _defaults(context, given or DEFAULT_FILE, paths)
        return given

    about = f"A file of settings. By default ./{DEFAULT_FILE}."
    return option(about, metavar="FILE", panel=WORK, is_eager=True, callback=take_defaults)


def _holds_paths(annotation: Any) -> bool:
    return annotation is Path or any(map(_holds_paths, get_args(annotation)))


def parameters_by_key(context: Context) -> dict[str, dict[str, Any]]:
    """For each command, its parameters by their flags' names."""
    return {
        name: {
            flag.lstrip("-").replace("_", "-"): parameter
            for parameter in command.params
            for flag in parameter.opts
            if parameter.name not in ("config", "help_all")
        }
        for name, command in context.find_root().command.commands.items()  # type: ignore[attr-defined]
    }


def _defaults(context: Context, path: Path, paths: set[str]) -> dict[str, Any]:
    """By parameter. `paths` are those of this command that take files or folders."""
    commands, name = parameters_by_key(context), context.info_name or ""
    is_empty = path.is_file() and not path.stat().st_size
    text = "" if is_empty else read_text(path, "a file of settings")
    with reading(path, "a file of settings", "docs/commands.md shows its format."):
        shared = _spelled(tomllib.loads(text), path)
    tables = {
        key: _spelled(shared.pop(key), path)
        for key in list(shared)
        if isinstance(shared[key], dict)
    }
    _require_known(tables, commands, path, "a command")
    _require_known(
        shared, {key: None for keys in commands.values() for key in keys}, path, "a setting"
    )
    for command, table in tables.items():
        _require_known(table, commands[command], path, f"a setting of {command}")
    misplaced = sorted(TABLE_ONLY.intersection(shared))
    if misplaced:
        raise InputError(
            f"{path}: {misplaced[0]} means something else in each command. Put it in a table, "
            "such as [audit]."
        )
    if "attack-steps" in commands[name]:  # it retrains a release, and is judged by the audit
        audit, context.meta[FOR_RETRAINING] = tables.get("audit", {}), {"settings_file": path}
        if "out" in audit:
            context.meta[FOR_RETRAINING]["audit_folder"] = path.parent / str(audit["out"])
        shared |= {_IN_RETRAINING.get(key, key): audit[key] for key in audit.keys() - _AUDITS_OWN}
        spelled = {key.replace("-", "_"): str(value) for key, value in shared.items()}
        context.meta[AUDITS] = {name: spelled.get(name) for name in WITHOUT_FORGETTING}
    values = {
        key: value
        for key, value in (shared | tables.get(name, {})).items()
        if key in commands[name]
    }
    if values:
        show(line(f"Using the settings in {path}."), stderr=True)
    given = {commands[name][key]: value for key, value in values.items()}
    return {
        parameter.name: _as_typed(value, parameter, path, parameter.name in paths)
        for parameter, value in given.items()
    }


def _spelled(table: dict[str, Any], path: Path) -> dict[str, Any]:
    spelled = {key.lower().replace("_", "-").lstrip("-"): value for key, value in table.items()}
    if len(spelled) < len(table):
        raise InputError(f"{path} spells one key in two ways. Keep one of them.")
    return spelled


def _require_known(
    keys: Mapping[str, Any], known: Mapping[str, Any], path: Path, what: str
) -> None:
    for key in keys.keys() - known.keys():
        (nearest,) = difflib.get_close_matches(key, known, n=1, cutoff=0)
        raise InputError(f"{path}: {key!r} isn't {what}. Did you mean {nearest}?")


def _as_typed(value: Any, parameter: Any, path: Path, is_path: bool) -> Any:
    """As the command line would give it, with paths relative to the file."""
    parts = value if isinstance(value, list) else [value]
    is_switch = getattr(parameter, "is_flag", False)
    if any(isinstance(part, dict | list) or isinstance(part, bool) != is_switch for part in parts):
        wanted = "true or false" if is_switch else "a number or a text"
        raise InputError(f"{path}: {parameter.name.replace('_', '-')} takes {wanted}, not {value}.")
    if is_switch:
        return value
    texts = [_anchored(str(part), parameter, path.parent, is_path) for part in parts]
    return texts if parameter.multiple or parameter.nargs == -1 else ",".join(texts)


def _anchored(text: str, parameter: Any, folder: Path, is_path: bool) -> str:
    if parameter.metavar == "SOURCE":
        from saecli.data.loading import anchored

        return anchored(text, folder)
    if parameter.metavar == "SPEC":
        return portable_clip(text, folder)
    # A release may be named by its file alone.
    is_name = parameter.metavar == "MODEL" and not (folder / text).exists()
    return str(folder / Path(text).expanduser()) if is_path and not is_name else text
