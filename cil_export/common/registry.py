"""Named attacks or methods: ours, those registered at run time, and installed plug-ins.

A plug-in is known by a digest of its code, so that editing it outdates what it made.
"""

import ast
import importlib.util
import pkgutil
import re
import site
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from cil_export.common.errors import InputError, describe
from cil_export.common.files import file_digest
from cil_export.common.keys import key_of

Entry = TypeVar("Entry")
_INSTALLED = (site.getusersitepackages(), *site.getsitepackages())
_THIS_PROCESS = uuid.uuid4().hex
_first_digests: dict[Path, str] = {}


class Registry(Mapping[str, Entry]):
    """A plug-in is imported only once it is used, so that a broken one harms nothing else."""

    def __init__(
        self, what: str, built_in: Mapping[str, Entry | str], check: Callable[[Any], None]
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
            return pkgutil.resolve_name(entry) if isinstance(entry, str) else entry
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


def source_digest(code: Any) -> str:
    """Of the file that defines this class or function, and the user's files that it imports.

    Code from a notebook, or made by a call, may hold values that no file shows. It counts as new.
    """
    module = sys.modules.get(getattr(code, "__module__", ""))
    is_top_level = getattr(module, getattr(code, "__qualname__", ""), None) is code
    owner, value = getattr(code, "_source_digest", (None, ""))
    if module and is_top_level and _runs_its_file(module):
        digests = [_file_digest(file) for file in _files(module, _package(module), set())]
        value = digests[0] if len(digests) == 1 else key_of(digests)
    elif owner is not code:
        value = uuid.uuid4().hex
    with suppress(AttributeError):  # kept on the code itself, so that it travels to Ray's workers
        code._source_digest = code, value
    return value


def _runs_its_file(module: ModuleType) -> bool:
    """A notebook's __main__ may have the file of a script that it once ran, or of its kernel."""
    file = getattr(module, "__file__", None)
    if file and module.__name__ == "__main__":
        return bool(module.__loader__) and not file.startswith(_INSTALLED)
    return bool(file)


def _file_digest(file: Path) -> str:
    """Once a file is edited, this process may be running its old code, which no other does."""
    content = file_digest(file) if file.is_file() else _THIS_PROCESS
    is_edited = _first_digests.setdefault(file, content) != content
    return key_of(content, _THIS_PROCESS) if is_edited else content


def _files(module: ModuleType, package: str, seen: set[ModuleType]) -> list[Path]:
    """`package` is the plug-in's, which counts even where it is installed."""
    file, top = getattr(module, "__file__", None), _package(module)
    if module in seen or not file:
        return []
    seen.add(module)
    is_library = top in ("saecli", "cil_export", *sys.stdlib_module_names)
    if top != package and (is_library or file.startswith(_INSTALLED)):
        return []
    files = []
    for imported in reversed(_imports(module, Path(file))):
        files += _files(imported, package, seen)
    return [*files, Path(file)]


def _package(module: ModuleType) -> str:
    return module.__name__.partition(".")[0]


def _imports(module: ModuleType, file: Path) -> list[ModuleType]:
    names = []
    with suppress(SyntaxError, ValueError, OSError):  # a compiled module has no source
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                home = importlib.util.resolve_name(relative, module.__package__)
                names += [home, *(f"{home}.{alias.name}" for alias in node.names)]
    return [sys.modules[name] for name in names if name in sys.modules]
