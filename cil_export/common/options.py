"""The settings that a plug-in declares for itself, as a `Frozen` model. Imports no torch."""

import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, ValidationError

from cil_export.common.errors import InputError, describe
from cil_export.common.settings import Frozen


class _HashableDict(dict[str, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))


# For a field `options: OptionValues = NO_OPTIONS`, whose frozen model then stays hashable.
OptionValues = Annotated[dict[str, Any], AfterValidator(_HashableDict)]
NO_OPTIONS: OptionValues = _HashableDict()


def parse_options(pairs: Iterable[str]) -> dict[str, Any]:
    """Each is NAME=VALUE. A value is JSON, or else plain text."""
    values = {}
    for pair in pairs:
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not (name and equals):
            raise InputError(f"--option {pair} must be NAME=VALUE, such as --option weight=3.")
        try:
            values[name] = json.loads(text)
        except ValueError:
            values[name] = text
    return values


def resolve_options(
    declared: type[Frozen], values: Mapping[str, Any], owner: str
) -> dict[str, Any]:
    """Every option of `owner` as JSON values, defaults included: what keys and files record."""
    for name in values:
        if name not in declared.model_fields:
            known = ", ".join(declared.model_fields) or "none"
            raise InputError(f"There is no option {name!r} for {owner}. It has {known}.")
    try:
        return declared.model_validate(values).model_dump(mode="json")
    except ValidationError as error:
        raise InputError(f"The options don't suit {owner}: {describe(error)}.") from error


def spell_options(values: Mapping[str, Any]) -> list[str]:
    return [f"{name} {value}" for name, value in values.items()]
