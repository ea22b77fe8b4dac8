"""Where a data set's pixels come from, as upright 8-bit RGB.

Sources are lazy, and can be sent to worker processes.
"""

import hashlib
import io
import os
import re
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image, ImageOps

from cil_export.common.errors import reading
from cil_export.common.keys import key_of
from saecli.data.file_tree import FileTree

MAX_PIXELS = 2**27
FILLS_16_BITS = "saecli.fills_16_bits"  # in `info`, for 16-bit images alone
_LARGE_PIXELS = 2**24
_one_large_at_a_time = threading.Lock()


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
        """With its folder, since classes often number their files alike."""
        return "/".join(Path(os.fsdecode(self.names[row])).with_suffix("").parts[-2:])

    def fingerprint(self, rows: np.ndarray) -> str:
        return self.tree.content_digest([os.fsdecode(name) for name in self.names[rows]])

    def size_fingerprint(self) -> str:
        return key_of([self.tree.size(os.fsdecode(name)) for name in self.names])


def decode(content: bytes, origin: str) -> Image.Image:
    if content[4:8] == b"ftyp":  # how HEIC files begin
        import pillow_heif

        pillow_heif.register_heif_opener()
    with reading(origin, "an image", "Remove or replace it."):
        try:
            image = Image.open(io.BytesIO(content))
        except Image.UnidentifiedImageError:
            raise ValueError("its format is unknown") from None
        pixels = image.width * image.height
        if pixels > MAX_PIXELS:
            raise ValueError(f"it has more than {MAX_PIXELS:,} pixels, the limit")
        # Pillow opens 16-bit colour as 8-bit, and only its decoder's arguments show that.
        is_deep = re.search(r"I;16|;16[BLN]|'ppm.*65535", f"{image.mode}{image.tile[:1]}")
        with _one_large_at_a_time if pixels > _LARGE_PIXELS else nullcontext():
            rgb = _to_rgb(image)
        if is_deep:
            rgb.info[FILLS_16_BITS] = _fills_16_bits(np.asarray(rgb))
        return rgb


def _fills_16_bits(levels: np.ndarray) -> bool:
    """A few white pixels don't count: they may be a marker, or a faulty part of the sensor."""
    return bool(np.mean((levels >= 64) & (levels < 255)) > 0.001 or np.mean(levels == 255) > 0.05)


def _to_rgb(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):  # convert() would clip these to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("F", "I"):
        raise ValueError("its 32-bit pixels have no fixed range")
    return (image.convert("RGBA") if image.mode == "P" else image).convert("RGB")
