"""A small world drawn from Font Awesome Free's glyphs, so that the demo needs no download."""

import json
import math
from collections.abc import Sequence
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cil_export.common.files import derive_seed
from saecli.data.dataset import ImageSet

SIDE = 32
_STENCIL_SIDE = 48

# In the order in which they are learned: eight, then three to a task.
CLASSES = (
    *("bicycle", "tree", "house", "fish", "car", "key", "bell", "cat"),
    *("plane", "umbrella", "anchor"),
    *("guitar", "horse", "camera"),
    *("rocket", "crown", "leaf"),
    *("motorcycle", "star", "truck"),
)

POOD_CLASSES = tuple(
    """atom award baby bacon bath bed binoculars bolt bomb bone book brain briefcase broom brush
    bucket bug bullhorn burger bus calculator calendar campground carrot chair church city
    clipboard clock cloud compass cookie couch cow crow cube dice dna dog dove dragon droplet drum
    dumbbell egg envelope eraser eye fan feather fire flag flask folder frog gamepad gavel gear
    gem ghost gift glasses globe hammer hand headphones heart helicopter hippo hourglass keyboard
    laptop lemon lightbulb lock magnet map medal microphone microscope moon mountain music paw pen
    phone plug robot sailboat scissors shirt skull snowflake spider sun tent tractor train trophy
    wrench""".split()  # noqa: SIM905 (a hundred quoted words read worse)
)


def _asset(name: str) -> Path:
    folder = "fontawesomefree/static/fontawesomefree"
    return Path(str(distribution("fontawesomefree").locate_file(f"{folder}/{name}")))


@cache
def _characters() -> dict[str, str]:
    icons = json.loads(_asset("metadata/icons.json").read_bytes())
    return {name: chr(int(icon["unicode"], 16)) for name, icon in icons.items()}


@cache
def stencil(name: str, side: int = _STENCIL_SIDE) -> Image.Image:
    """The glyph in white on black."""
    font = ImageFont.truetype(_asset("webfonts/fa-solid-900.ttf"), side * 3 // 4)
    image = Image.new("L", (side, side))
    ImageDraw.Draw(image).text((side / 2, side / 2), _characters()[name], 255, font, anchor="mm")
    return image


def draw(names: Sequence[str], per_class: int, purpose: str, *, varied: bool = False) -> ImageSet:
    """Each `purpose` gets drawings of its own, the same on every call.

    `varied` is for CLIP, which also sees dark glyphs. The classifiers get light ones, which they
    learn in seconds, under heavier grain, so that noise alone doesn't fool them.
    """
    rng = np.random.RandomState(derive_seed(purpose) % 2**32)
    labels = np.tile(np.arange(len(names)), per_class)
    coverage = np.stack([_pose(stencil(names[label]), rng) for label in labels])[..., None] / 255

    count = len(labels)
    background = rng.uniform(70, 185, (count, 1, 1, 3)) + np.stack(
        [_shading(rng) for _ in range(count)]
    )
    # Faint enough that a perturbation of 32 levels competes with the glyph, as it does in photos.
    contrast = rng.choice([-1, 1], (count, 1, 1, 1)) * rng.uniform(25, 75, (count, 1, 1, 1))
    ink = (contrast if varied else np.abs(contrast)) + rng.uniform(-20, 20, (count, 1, 1, 3))
    grain = rng.normal(0, 4, (count, SIDE, SIDE, 3))
    if not varied:
        grain *= 1 + 7 * rng.uniform(size=(count, 1, 1, 1)) ** 2
    pixels = (background + coverage * ink + grain).round().clip(0, 255).astype(np.uint8)
    return ImageSet.from_arrays(pixels, labels, names)


def _pose(glyph: Image.Image, rng: np.random.RandomState) -> np.ndarray:
    angle = rng.uniform(-0.3, 0.3)
    step = _STENCIL_SIDE / SIDE / rng.uniform(0.75, 1.1)
    cos, sin = step * math.cos(angle), step * math.sin(angle)
    x, y = SIDE / 2 + rng.uniform(-3, 3, 2)
    middle = _STENCIL_SIDE / 2
    matrix = cos, sin, middle - cos * x - sin * y, -sin, cos, middle + sin * x - cos * y
    return np.asarray(
        glyph.transform((SIDE, SIDE), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    )


def _shading(rng: np.random.RandomState) -> np.ndarray:
    patches = Image.fromarray(rng.randint(0, 40, (3, 3, 3), np.uint8))
    return np.asarray(patches.resize((SIDE, SIDE), Image.Resampling.BICUBIC), np.float32) - 20
