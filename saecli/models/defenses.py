"""Defenses that wrap a model at prediction time, so they work on anyone's."""

import io
from collections.abc import Callable
from typing import get_args

import numpy as np
from PIL import Image

from cil_export.common.settings import SMOOTHING_SIGMA, Wrapper

JPEG_QUALITY = 75
COLOUR_BITS = 4


def through_jpeg(image: Image.Image, quality: int = JPEG_QUALITY) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def jpeg(pixels: np.ndarray, quality: int = JPEG_QUALITY) -> np.ndarray:
    return np.array([through_jpeg(Image.fromarray(image), quality) for image in pixels])


def _bit_depth(pixels: np.ndarray) -> np.ndarray:
    step = 255 // (2**COLOUR_BITS - 1)
    return (np.rint(pixels / step) * step).astype(np.uint8)


def _median(pixels: np.ndarray) -> np.ndarray:
    """Over each pixel and its neighbours above and to the left; the upper of the middle two."""
    padded = np.pad(pixels, ((0, 0), (1, 0), (1, 0), (0, 0)), "edge")
    corners = [padded[:, :-1, :-1], padded[:, :-1, 1:], padded[:, 1:, :-1], pixels]
    return np.sort(corners, axis=0)[2]


TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "jpeg": jpeg,
    "bit-depth": _bit_depth,
    "median": _median,
}
WRAPPERS: tuple[Wrapper, ...] = get_args(Wrapper)
# What a defense leaves in the weights, and so can't be taken off.
TRAINED_IN: dict[str | None, str] = {
    "adversarial": "adversarial",
    "denoise": "denoise",
    "smoothing": "noise training",
}


def defended(
    predict: Callable[[np.ndarray], np.ndarray],
    pixels: np.ndarray,
    defense: str | None,
    draws: int,
    seed: int,
) -> np.ndarray:
    """`predict`'s answers for uint8 images, from behind the defense."""
    if defense != "smoothing":
        return predict(TRANSFORMS[defense](pixels) if defense in TRANSFORMS else pixels)
    rng = np.random.RandomState(seed)
    votes = []
    for _ in range(draws):
        noisy = pixels + rng.normal(0, 255 * SMOOTHING_SIGMA, pixels.shape)
        votes.append(predict(noisy.round().clip(0, 255).astype(np.uint8)))
    return np.apply_along_axis(_commonest, 0, np.array(votes))


def _commonest(ballots: np.ndarray) -> int:
    answers, counts = np.unique(ballots, return_counts=True)
    return answers[counts.argmax()]
