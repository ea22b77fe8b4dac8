"""A digest of a plug-in's code, so that editing it outdates what it made."""

import ast
import site
import sys
import uuid
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from cil_export.common.files import digest, file_digest

_INSTALLED = (site.getusersitepackages(), *site.getsitepackages())
_THIS_PROCESS = uuid.uuid4().hex
_first_digests: dict[Path, str] = {}


def source_digest(code: Any) -> str:
    """Of the file that defines this class or function, and the user's files that it imports.

    Code from a notebook, or made by a call, may hold values that no file shows. It counts as new.
    """
    module = sys.modules.get(getattr(code, "__module__", ""))
    is_top_level = getattr(module, getattr(code, "__qualname__", ""), None) is code
    owner, value = getattr(code, "_source_digest", (None, ""))
    if module and is_top_level and _runs_its_file(module):
        digests = [_file_digest(file) for file in _files(module, _package(module), set())]
        value = digests[0] if len(digests) == 1 else digest(digests)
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
    return digest(content, _THIS_PROCESS) if is_edited else content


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
                home = resolve_name("." * node.level + (node.module or ""), module.__package__)
                names += [home, *(f"{home}.{alias.name}" for alias in node.names)]
    return [sys.modules[name] for name in names if name in sys.modules]
