"""Attacks that read only a model's scores: plain patterns, and Square (Andriushchenko et al.)."""

import math
from bisect import bisect_left
from collections.abc import Callable
from itertools import product

import numpy as np

from cil_export.common.images import Size
from saecli.perturbations.base import add_levels, enlarged

FIRST_AREA = 0.8  # of the image, that a square covers
HALVINGS = (0.002, 0.01, 0.04, 0.1, 0.2, 0.4, 0.8)  # of that area, at these shares of the queries
QUERIES_BETWEEN_CHECKS = 50
RANDOM_PATTERNS = 8

Margins = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of images, given their places


def plain_patterns(size: Size, seed: int) -> list[np.ndarray]:
    """Flat colours, halves, stripes and coarse blocks, as signs [H,W,3].

    They wake units that are off on ordinary images, of which a gradient says nothing.
    """
    rows, columns = np.indices(size)[..., None]
    splits = [2 * rows < size[0], 2 * columns < size[1]]
    splits += [stripes % 2 == 0 for stripes in (rows, columns, rows + columns)]
    blocks = np.random.RandomState(seed).choice([-1, 1], (RANDOM_PATTERNS, 4, 4, 1))
    patterns = [np.array(colour) for colour in product((-1, 1), repeat=3)]
    patterns += [sign * (2 * split - 1) for split in splits for sign in (-1, 1)]
    patterns += [enlarged(block, size) for block in blocks]
    return [np.broadcast_to(pattern, (*size, 3)).astype(np.int16) for pattern in patterns]


def square(
    margins_of: Margins,
    clean: np.ndarray,
    eps: int,
    queries: int,
    channels: int,
    seed: int,
    unfinished: Callable[[int, np.ndarray], np.ndarray],
) -> np.ndarray:
    """Random squares of ±ε, each kept where it lowers the margin. `clean` is uint8 [N,H,W,3].

    All images get the same draws, so that an image's result doesn't depend on its batch.
    """
    random, (height, width) = np.random.default_rng(seed), clean.shape[1:3]

    def levels(*shape: int) -> np.ndarray:
        return eps * (2 * random.integers(2, size=(*shape, channels), dtype=np.int16) - 1)

    active = np.arange(len(clean))
    best = add_levels(clean, levels(width))
    margins = margins_of(best, active)
    for query in range(queries):
        if query % QUERIES_BETWEEN_CHECKS == 0:
            active = active[unfinished(query, margins)[active]]
        if not len(active):
            break
        area = FIRST_AREA / 2 ** bisect_left(HALVINGS, query / queries)
        side = min(max(1, round(math.sqrt(area * height * width))), height, width)
        top, left = random.integers(height - side + 1), random.integers(width - side + 1)
        window = slice(top, top + side), slice(left, left + side)
        before, change, tried = clean[active, *window], levels(), best[active]
        painted = add_levels(before, change)
        # A query that changes nothing would be wasted, so there the other sign is tried.
        is_same = (painted == tried[:, *window]).all((1, 2, 3), keepdims=True)
        tried[:, *window] = np.where(is_same, add_levels(before, -change), painted)
        new_margins = margins_of(tried, active)
        is_better = new_margins < margins[active]
        best[active[is_better]] = tried[is_better]
        margins[active[is_better]] = new_margins[is_better]
    return best
