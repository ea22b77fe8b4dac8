"""The visible files of a folder or a zip archive, by their relative POSIX names."""

import hashlib
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cil_export.common.errors import InputError, reading
from cil_export.common.files import file_digest, stamp_of
from cil_export.common.keys import key_of
from saecli.common.cache import cached
from saecli.common.inputs import MIB

MAX_FILE_BYTES = 256 * MIB
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".heic", ".heif", ".hif"),
)


def images_among(names: Sequence[str]) -> list[str]:
    return [name for name in names if name.lower().endswith(IMAGE_SUFFIXES)]


class FileTree:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.zipped = root.is_file()
        self.has_links, self.hidden = False, 0  # known once `names` has run
        self._archives: dict[int, zipfile.ZipFile] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_archives": {}}

    def _archive(self) -> zipfile.ZipFile:
        # One per process: forked workers would otherwise share a file position.
        if os.getpid() not in self._archives:
            with reading(self.root, "a zip archive", "Download or pack it again."):
                self._archives[os.getpid()] = zipfile.ZipFile(self.root)
        return self._archives[os.getpid()]

    def names(self) -> list[str]:
        if self.zipped:
            files = {name for name in self._archive().namelist() if not name.endswith("/")}
            visible = sorted(name for name in files if all(map(_visible, name.split("/"))))
            self.hidden = len(files) - len(visible)
            return visible
        return sorted(self._walk(self.root, "", (self.root.resolve(),), set()))

    def _walk(
        self, folder: Path, prefix: str, above: tuple[Path, ...], followed: set[tuple[str, Path]]
    ) -> list[str]:
        """A link back to a folder above is a loop, and holds nothing new."""
        with reading(folder, "a folder"), os.scandir(folder) as listing:
            entries = [(entry, entry.is_symlink()) for entry in listing]
        files = []
        for entry, is_link in entries:
            if not _visible(entry.name):
                self.hidden += 1
                continue
            self.has_links |= is_link
            if is_link and "." not in entry.name and _is_dangling(Path(entry.path)):
                raise InputError(f"{entry.path} links to a folder that is gone. Mend or remove it.")
            if not (Path(entry.path).is_dir() if is_link else entry.is_dir()):
                files.append(prefix + entry.name)
                continue
            inner, real = f"{prefix}{entry.name}/", Path(entry.path).resolve()
            # Once under each split's class at most, or links among n folders would take n! steps.
            visit = "/".join(inner.split("/")[:2]), real
            is_loop = any(ancestor.is_relative_to(real) for ancestor in above)
            if visit not in followed and not is_loop:
                followed.add(visit)
                files += self._walk(Path(entry.path), inner, (*above, real), followed)
        return files

    def once_each(self, names: Sequence[str], classes: Sequence[object]) -> list[int]:
        """The positions in `names`, without further links to the same file."""
        if not self.has_links:
            return list(range(len(names)))
        first: dict[str, int] = {}
        for position, name in enumerate(names):
            earlier = first.setdefault(os.path.realpath(self.root / name), position)
            if classes[earlier] != classes[position]:
                raise InputError(
                    f"In {self.root}, links make {names[earlier]} and {name} one image of two "
                    "classes. Remove the link."
                )
        return list(first.values())

    def read(self, name: str, limit: int = MAX_FILE_BYTES) -> bytes:
        with reading(self.root / name, "a file", "Remove or replace it."):
            if self.size(name) > limit:
                raise ValueError(f"it is larger than {limit // MIB} MiB, the limit")
            if self.zipped:
                with self._archive().open(name) as member:
                    return member.read(self.size(name))  # bounded, whatever it really unpacks to
            if not (self.root / name).is_file():
                raise ValueError("it is no regular file")
            return (self.root / name).read_bytes()

    def size(self, name: str) -> int:
        with reading(self.root / name, "a file"):
            if self.zipped:
                return self._archive().getinfo(name).file_size
            return (self.root / name).stat().st_size

    def content_digest(self, names: Sequence[str]) -> str:
        if self.zipped:
            members = map(self._archive().getinfo, names)
            return key_of([(member.file_size, member.CRC) for member in members])
        return content_digest([f"{self.root}/{name}" for name in names], MAX_FILE_BYTES)


def content_digest(paths: Sequence[str], limit: int | None = None) -> str:
    """The files are read once. After that, their sizes and times show that they are unchanged."""
    state, is_settled = hashlib.sha256(), True
    for path in paths:
        with reading(path, "a file", "Remove or replace it."):
            stamp = stamp_of(path)
            if limit and (stamp[1] if stamp else Path(path).stat().st_size) > limit:
                raise ValueError(f"it is larger than {limit // MIB} MiB, the limit")
        state.update(repr((path, stamp)).encode())
        is_settled &= stamp is not None

    def read() -> np.ndarray:
        return np.array(key_of([file_digest(Path(path)) for path in paths]))

    return str(cached("fingerprints", state.hexdigest(), read) if is_settled else read())


def _visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")  # thumbnails


def _is_dangling(link: Path) -> bool:
    """A link to itself lost nothing."""
    return not os.path.lexists(link.parent / link.readlink())
