"""Named attacks or methods: ours, those registered at run time, and installed plug-ins."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from pkgutil import resolve_name
from typing import Any, TypeVar

from cil_export.common.errors import InputError, describe
from cil_export.common.sources import source_digest

Entry = TypeVar("Entry")


class Registry(Mapping[str, Entry]):
    """A plug-in is imported only once it is used, so that a broken one harms nothing else."""

    def __init__(
        self,
        what: str,
        built_in: Mapping[str, Entry | str],
        check: Callable[[Any], None],
    ) -> None:
        """A text is `module:name`, imported on use. `check` raises for an unfit plug-in."""
        self.what, self.built_in, self.check = what, built_in, check
        self.registered: dict[str, Entry] = {}

    @cached_property
    def installed(self) -> dict[str, EntryPoint]:
        return {point.name: point for point in entry_points(group=f"saecli.{self.what}s")}

    def register(self, name: str, entry: Entry) -> None:
        if name in self.built_in or not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name):
            raise InputError(
                f"{name!r} can't name a new {self.what}. Choose a name that saecli doesn't use, "
                "of lower-case letters, digits and dashes."
            )
        self.check(entry)
        # Notes the files of a method, or of an attack's builder, so that a later edit shows.
        source_digest(getattr(entry, "builder", entry))
        self.registered[name] = entry

    def spelled(self, name: Any) -> str:
        """A known name, in whatever case it was typed."""
        for known in self:
            if known.lower() == str(name).lower():
                return known
        raise InputError(
            f"There is no {self.what} {name!r}. Choose from {', '.join(self)}, or install the "
            "plug-in that has it."
        )

    def __getitem__(self, name: str) -> Entry:
        name = self.spelled(name)
        if name in self.built_in:
            entry = self.built_in[name]
            return resolve_name(entry) if isinstance(entry, str) else entry
        if name not in self.registered:
            point = self.installed[name]
            try:
                self.register(name, point.load())
            except (Exception, SystemExit) as error:
                raise InputError(
                    f"The {self.what} plug-in {name!r} ({point.value}) is broken: "
                    f"{describe(error)}. Repair or uninstall it."
                ) from error
        return self.registered[name]

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __iter__(self) -> Iterator[str]:
        return iter({**self.built_in, **self.registered, **self.installed})

    def __len__(self) -> int:
        return len(list(iter(self)))
