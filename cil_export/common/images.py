"""What training needs from a data set, and the one way an image is fitted to a size."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from PIL import Image

from cil_export.common.settings import Interpolation, Resize, Rounding

Size = tuple[int, int]  # height, width

# Up to this side an image is a thumbnail: kept whole, held in memory, augmented as CIFAR is.
THUMBNAIL_SIDE = 64
TINY_SIDE = 32  # as CIFAR's
CENTRE_CROP = 224 / 256
MAX_SIDE = 4096  # of a model's input
# A longer strip is cropped first, since resizing all of it could exhaust the memory.
_MAX_RESIZED_PIXELS = 2**25


Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # mean, std

CIFAR_STATISTICS: Statistics = (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)
IMAGENET_STATISTICS: Statistics = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def is_photo(size: Size) -> bool:
    return max(size) > THUMBNAIL_SIDE


class LabelledImages(Protocol):
    @property
    def labels(self) -> np.ndarray: ...

    @property
    def class_names(self) -> tuple[str, ...]: ...

    @property
    def fingerprint(self) -> str:
        """Different for other images or labels, and the same wherever they are stored."""

    @property
    def size_fingerprint(self) -> str:
        """The first release's, which knew files by their sizes alone."""

    def open(self, index: int) -> Image.Image:
        """The upright RGB image."""

    def read(self, indices: np.ndarray, size: Size) -> np.ndarray:
        """uint8 [N,H,W,3], each image passed through `Geometry.fit`."""


@dataclass(frozen=True)
class Geometry:
    """How a photo is brought to a model's size: resized, and then its centre kept."""

    resize: Resize = "crop"  # crop keeps the proportions, and squash doesn't
    # The share of each side that is kept. None: all of a thumbnail, and 224 of 256 otherwise, and
    # an image of the very size is left alone.
    crop: float | None = None
    interpolation: Interpolation = "bilinear"
    rounding: Rounding = "nearest"  # libraries place the crop a pixel apart

    def fit(self, image: Image.Image, size: Size) -> Image.Image:
        height, width = size
        if self.crop is None and image.size == (width, height):
            return image
        (high, wide), (top, left) = self._placed((image.height, image.width), size)
        resample = Image.Resampling[self.interpolation.upper()]
        if high * wide <= _MAX_RESIZED_PIXELS:
            return image.resize((wide, high), resample).crop(
                (left, top, left + width, top + height)
            )
        (y0, y1), (x0, x1) = self.seen((image.height, image.width), size)
        return image.resize((width, height), resample, (x0, y0, x1, y1))

    def seen(self, photo: Size, size: Size) -> list[tuple[float, float]]:
        """Down and across a photo, where the part that is kept begins and ends."""
        if self.crop is None and photo == size:
            return [(0, side) for side in photo]
        axes = zip(photo, size, *self._placed(photo, size), strict=True)
        return [
            (start * side / scaled, (start + kept) * side / scaled)
            for side, kept, scaled, start in axes
        ]

    def _placed(self, photo: Size, size: Size) -> tuple[Size, Size]:
        """The photo's size once it is resized, and the corner of the crop there."""
        wide, high = self._scaled(photo, size)
        to_whole = math.floor if self.rounding == "transformers" else round
        return (high, wide), (to_whole((high - size[0]) / 2), to_whole((wide - size[1]) / 2))

    def _scaled(self, photo: Size, size: Size) -> tuple[int, int]:
        """Its width and height."""
        (down, across), (height, width) = photo, size
        is_whole = self.resize == "squash" or not is_photo(size)
        kept = self.crop or (1 if is_whole else CENTRE_CROP)
        if self.rounding == "nearest" and self.resize == "crop":
            scale = max(width / across, height / down) / kept
            return max(width, round(across * scale)), max(height, round(down * scale))
        wide, high = (math.floor(side / kept + 1e-6) for side in (width, height))
        if self.resize == "squash":
            return wide, high
        if self.rounding == "torchvision" and wide != high:  # it has no such resizing, but timm has
            ratio = min(across / wide, down / high)
            return round(across / ratio), round(down / ratio)
        covering = high * across // down, wide * down // across
        return max(wide, covering[0]), max(high, covering[1])

    def flags(self, replacing: "Geometry | None" = None) -> str:
        """Defaults are left out, unless they must undo what `replacing` declares."""
        other, parts = replacing or Geometry(), []
        for name in ("resize", "crop", "interpolation"):
            value = getattr(self, name)
            if value and value != getattr(other, name):
                parts.append(f"--{name} {value:g}" if name == "crop" else f"--{name} {value}")
        return " ".join(parts)
