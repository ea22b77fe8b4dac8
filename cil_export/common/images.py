"""What training needs from a data set, and the one way an image is fitted to a size."""

from typing import Protocol

import numpy as np
from PIL import Image

Size = tuple[int, int]  # height, width

# Up to this side an image is a thumbnail: kept whole, held in memory, augmented as CIFAR is.
THUMBNAIL_SIDE = 64
CENTRE_CROP = 224 / 256


Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # mean, std

CIFAR_STATISTICS: Statistics = (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)
IMAGENET_STATISTICS: Statistics = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class LabelledImages(Protocol):
    @property
    def labels(self) -> np.ndarray: ...

    @property
    def class_names(self) -> tuple[str, ...]: ...

    @property
    def fingerprint(self) -> str:
        """Cheap to compute, and different for other images or labels."""

    def open(self, index: int) -> Image.Image:
        """The upright RGB image."""

    def read(self, indices: np.ndarray, size: Size) -> np.ndarray:
        """uint8 [N,H,W,3], each image passed through `fit_image`."""


def fit_image(image: Image.Image, size: Size) -> Image.Image:
    """Resize and centre-crop; above thumbnail size, in ImageNet's 256-to-224 proportion."""
    height, width = size
    if image.size == (width, height):
        return image
    kept = CENTRE_CROP if max(size) > THUMBNAIL_SIDE else 1
    scale = max(width / image.width, height / image.height) / kept
    scaled = max(width, round(image.width * scale)), max(height, round(image.height * scale))
    left, top = round((scaled[0] - width) / 2), round((scaled[1] - height) / 2)
    resized = image.resize(scaled, Image.Resampling.BILINEAR)
    return resized.crop((left, top, left + width, top + height))
