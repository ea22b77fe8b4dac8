"""Where a data set's pixels come from. Sources are lazy and can be sent to worker processes."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from cil_export.common.files import digest
from saecli.data.decoding import decode
from saecli.data.file_tree import FileTree


class Source(Protocol):
    def open(self, row: int) -> Image.Image: ...

    def name(self, row: int) -> str: ...

    def fingerprint(self, rows: np.ndarray) -> str:
        """Of the content of at least these rows."""

    def size_fingerprint(self) -> str:
        """The first release's, by which the runs that it stored know their data."""


class ArraySource:
    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = pixels

    def open(self, row: int) -> Image.Image:
        return Image.fromarray(self.pixels[row])

    def name(self, row: int) -> str:
        return f"{row:05d}"

    def fingerprint(self, rows: np.ndarray) -> str:
        return self.size_fingerprint()

    def size_fingerprint(self) -> str:
        return hashlib.sha256(np.ascontiguousarray(self.pixels).data).hexdigest()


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

    def fingerprint(self, rows: np.ndarray) -> str:
        return self.tree.content_digest([os.fsdecode(name) for name in self.names[rows]])

    def size_fingerprint(self) -> str:
        return digest([self.tree.size(os.fsdecode(name)) for name in self.names])
