"""Where a data set's pixels come from. Sources are lazy and can be sent to worker processes."""

import hashlib
import io
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image, ImageOps

from cil_export.common.errors import reading
from cil_export.common.files import digest


class Source(Protocol):
    def open(self, row: int) -> Image.Image: ...

    def name(self, row: int) -> str: ...

    def fingerprint(self) -> str: ...


def decode(content: bytes, origin: str) -> Image.Image:
    with reading(origin, "an image", "Remove or replace it."):
        try:
            image: Image.Image = Image.open(io.BytesIO(content))
        except Image.UnidentifiedImageError:
            raise ValueError("its format is unknown") from None
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):  # convert() would clip these to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode in ("F", "I"):
            raise ValueError("its 32-bit pixels have no fixed range")
        if image.mode == "P":
            image = image.convert("RGBA")
        return image.convert("RGB")


class ArraySource:
    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = pixels

    def open(self, row: int) -> Image.Image:
        return Image.fromarray(self.pixels[row])

    def name(self, row: int) -> str:
        return f"{row:05d}"

    def fingerprint(self) -> str:
        return hashlib.sha256(np.ascontiguousarray(self.pixels).data).hexdigest()


class FileTree:
    """The visible files of a folder or a zip archive, by their relative POSIX names."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.zipped = root.is_file()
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
            found = [name for name in self._archive().namelist() if not name.endswith("/")]
            return sorted(name for name in found if all(map(_visible, name.split("/"))))
        found = []
        for folder, folders, files in os.walk(self.root, followlinks=True):
            folders[:] = filter(_visible, folders)
            prefix = "".join(f"{part}/" for part in Path(folder).relative_to(self.root).parts)
            found += [prefix + file for file in files if _visible(file)]
        return sorted(found)

    def read(self, name: str) -> bytes:
        with reading(self.root / name, "a file"):
            return self._archive().read(name) if self.zipped else (self.root / name).read_bytes()

    def size(self, name: str) -> int:
        with reading(self.root / name, "a file"):
            if self.zipped:
                return self._archive().getinfo(name).file_size
            return (self.root / name).stat().st_size


def _visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


class FileSource:
    def __init__(self, tree: FileTree, names: Sequence[str]) -> None:
        self.tree = tree
        # One array, so that forked workers don't copy a million strings page by page.
        self.names = np.array([os.fsencode(name) for name in names])

    def open(self, row: int) -> Image.Image:
        name = os.fsdecode(self.names[row])
        return decode(self.tree.read(name), f"{self.tree.root}/{name}")

    def name(self, row: int) -> str:
        return Path(os.fsdecode(self.names[row])).stem

    def fingerprint(self) -> str:
        return digest([self.tree.size(os.fsdecode(name)) for name in self.names])
