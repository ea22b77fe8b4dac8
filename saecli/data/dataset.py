"""The one data set type."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
import PIL
from PIL import Image

from cil_export.common.errors import InputError
from cil_export.common.images import Geometry, Size, is_photo
from cil_export.common.keys import key_of
from saecli.common.cache import cached
from saecli.common.names import name_key
from saecli.data.sources import FILLS_16_BITS, ArraySource, Source

UNLABELLED = -1
PART_IMAGES = 256


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Images, decoded on demand, with a position in `class_names` for each (−1 if unknown)."""

    source: Source
    rows: np.ndarray
    labels: np.ndarray
    class_names: tuple[str, ...]
    origin: str
    geometry: Geometry = field(default_factory=Geometry)  # how `read` fits them to a size
    warnings: tuple[str, ...] = ()  # doubts about how they were read, for any result to show
    unread: str = ""  # a file that seems to be one of them, but has no known format or split
    # Of a source with one split: all of it, unless that is a test split; or its held-out fifth.
    part: Literal["unsplit", "fifth", "fifth of the tests"] | None = None

    @classmethod
    def of(
        cls, source: Source, labels: Sequence[int] | np.ndarray, names: Sequence[str], origin: str
    ) -> "ImageSet":
        array = np.asarray(labels, dtype=np.int64)
        if not len(array):
            raise InputError(f"{origin} holds no images.")
        if array.min() < UNLABELLED or array.max() >= len(names):
            raise InputError(f"{origin} has labels outside its {len(names)} class names.")
        return cls(source, np.arange(len(array)), array, tuple(names), origin)

    @classmethod
    def from_arrays(
        cls, pixels: np.ndarray, labels: Sequence[int] | np.ndarray, class_names: Sequence[str]
    ) -> "ImageSet":
        """`pixels` is uint8 [N,H,W,3] in RGB order."""
        if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[::3] != (len(labels), 3):
            raise InputError(
                f"Expected uint8 pixels [{len(labels)},H,W,3], got {pixels.dtype} {pixels.shape}."
            )
        return cls.of(ArraySource(pixels), labels, class_names, "images in memory")

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def fingerprint(self) -> str:
        return self._with_rows(self.source.fingerprint(self.rows))

    @property
    def size_fingerprint(self) -> str:
        return self._with_rows(self.source.size_fingerprint())

    def is_known_as(self, fingerprint: str | None) -> bool:
        return fingerprint in (self.size_fingerprint, self.fingerprint)

    def _with_rows(self, content: str) -> str:
        return hashlib.sha256(
            content.encode() + self.rows.tobytes() + self.labels.tobytes()
        ).hexdigest()

    def open(self, index: int) -> Image.Image:
        image = self.source.open(int(self.rows[index]))
        if image.info.get(FILLS_16_BITS) is False and not self._fills_16_bits:
            raise InputError(
                f"The 16-bit images of {self.origin}, such as {self.name(index)}, use at most 14 "
                "of their bits, and would turn out almost black. Convert them to 8 bits as the "
                "model's owner does."
            )
        return image

    @cached_property
    def _fills_16_bits(self) -> bool:
        """One dark image among bright ones is only dark."""
        samples = [
            self.source.open(int(row)).info.get(FILLS_16_BITS) for row in spread(self.rows, 32)
        ]
        return 3 * samples.count(True) >= max(1, samples.count(False))

    def fitted_by(self, geometry: Geometry) -> "ImageSet":
        return replace(self, geometry=geometry)

    def name(self, index: int) -> str:
        return self.source.name(int(self.rows[index]))

    def read(self, indices: np.ndarray, size: Size) -> np.ndarray:
        """uint8 [N,H,W,3]."""
        pixels = np.empty((len(indices), *size, 3), np.uint8)

        def fill(position: int) -> None:
            pixels[position] = np.asarray(self.geometry.fit(self.open(indices[position]), size))

        # In row order, which sources that read in blocks depend on for speed.
        positions = np.argsort(self.rows[indices], kind="stable")
        if not is_photo(size):  # threads only slow tiny images down
            list(map(fill, positions))
        else:
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(fill, positions))
        return pixels

    def in_parts(self, size: Size) -> Iterator[np.ndarray]:
        """All the pixels, a few hundred images at a time."""
        for part in np.array_split(np.arange(len(self)), len(self) // PART_IMAGES + 1):
            yield self.read(part, size)

    def select(self, indices: np.ndarray) -> "ImageSet":
        """By positions or by a mask."""
        return replace(self, rows=self.rows[indices], labels=self.labels[indices])

    def sample(self, count: int | None, seed: int) -> "ImageSet":
        """A seeded sample that draws on the classes in proportion to their sizes."""
        if count is None or count >= len(self):
            return self
        return self.select(np.sort(interleave(self.labels, seed)[:count]))


def interleave(labels: np.ndarray, seed: int) -> np.ndarray:
    """A random order in which every prefix has the classes in proportion."""
    rng = np.random.RandomState(seed)  # its stream is frozen, so stored baselines stay valid
    place = np.empty(len(labels))
    for members in by_class(labels):
        place[members] = (rng.permutation(len(members)) + rng.random_sample()) / len(members)
    return np.argsort(place, kind="stable")


def by_class(labels: np.ndarray) -> list[np.ndarray]:
    """Each class's positions, in the order of the labels."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def ranks(images: ImageSet) -> np.ndarray:
    """Each image's place within its class, in a random order."""
    order, rank = interleave(images.labels, 0), np.empty(len(images))
    for places in by_class(images.labels[order]):
        rank[order[places]] = np.arange(len(places))
    return rank


def numbered(names: Sequence[str | None]) -> tuple[list[int], list[str]]:
    """From each image's class name to labels and class names. Spellings of one name are merged."""
    key = {name: _spelling(name) for name in sorted(set(filter(None, names)), reverse=True)}
    classes = sorted({spelling: name for name, spelling in key.items()}.values())
    position = {key[name]: label for label, name in enumerate(classes)}
    known = {name: position[key[name]] if name else UNLABELLED for name in set(names)}
    return [known[name] for name in names], classes


def _spelling(name: str) -> tuple[str, ...]:
    """A dash at either end or between digits may tell classes apart, as in A and A-."""
    return tuple(map(name_key, re.split(r"^-|-$|(?<=\d)[\s_-]+(?=\d)", name)))


def image_hashes(images: ImageSet, size: Size) -> list[bytes]:
    """Equal for images that a model would get the same pixels from."""

    def hash_all() -> np.ndarray:
        each = (pixels for part in images.in_parts(size) for pixels in part)
        return np.array([[*hashlib.sha256(pixels.data).digest()] for pixels in each], np.uint8)

    key = key_of(images.fingerprint, size, images.geometry, PIL.__version__)
    return [row.tobytes() for row in cached("hashes", key, hash_all)]


def spread(indices: np.ndarray, most: int) -> np.ndarray:
    """Evenly spaced picks."""
    return indices[np.linspace(0, len(indices) - 1, min(most, len(indices))).astype(int)]


SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "eval": "val",
}


def split_named_in(path: str) -> str:
    """The last word that names a split, as in seg_train or data/test-00000; else empty."""
    words = re.split(r"[^a-z]+", path.lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), "")
