"""Identical images, which are one piece of evidence however often a set holds them."""

import numpy as np

from cil_export.common.images import Geometry, Size
from saecli.data.dataset import ImageSet, image_hashes

# Public sets have a stray image in two classes; CIFAR-100's test split has two. Keeping so few
# narrows no interval noticeably, and keeps the figures comparable with published ones.
_TOLERATED_IN_TWO_CLASSES = 0.001


def without_copies(images: ImageSet, geometry: Geometry, size: Size) -> tuple[ImageSet, list[str]]:
    """The first of all that a model would get the same pixels from, and a warning if any go."""
    first: dict[bytes, int] = {}
    hashes = image_hashes(images.fitted_by(geometry), size)
    firsts = np.array([first.setdefault(image_hash, n) for n, image_hash in enumerate(hashes)])
    is_copy = firsts != np.arange(len(images))
    is_relabelled = images.labels[firsts] != images.labels
    if is_relabelled.mean() <= _TOLERATED_IN_TWO_CLASSES:
        is_copy &= ~is_relabelled
    if not is_copy.any():
        return images, []
    copy, relabelled = int(is_copy.argmax()), int((is_copy & is_relabelled).sum())
    text = (
        f"{is_copy.sum():,} images of {images.origin} are left out as copies of others, as "
        f"{images.name(copy)} is of {images.name(firsts[copy])}."
    )
    text += f" {relabelled:,} of them have another class than the first." if relabelled else ""
    return images.select(~is_copy), [text]


def apart_from(images: ImageSet, scored: ImageSet, size: Size) -> ImageSet:
    """Those that a model wouldn't get the same pixels from as from any of `scored`."""
    known = set(image_hashes(scored.fitted_by(images.geometry), size))
    return images.select(np.array([own not in known for own in image_hashes(images, size)], bool))
