"""Trying the usual preprocessing conventions, since the wrong one raises no error."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from cil_export.common.images import (
    CENTRE_CROP,
    CIFAR_STATISTICS,
    IMAGENET_STATISTICS,
    Geometry,
    Size,
)
from saecli.common.intervals import paired_difference
from saecli.data.dataset import ImageSet, interleave, spread
from saecli.evaluation.predictions import remembered
from saecli.evaluation.result import BetterPreprocessing
from saecli.evaluation.settings import EvaluationSettings
from saecli.models.classifier import OnnxClassifier
from saecli.models.preprocessing import Preprocessing

CONVENTIONS = {
    "0–1": Preprocessing(),
    "0–255": Preprocessing(255),
    "−1–1": Preprocessing(1, (0.5,) * 3, (0.5,) * 3),
    "0–255 minus 128": Preprocessing(255, (128,) * 3),
    "ImageNet": Preprocessing(1, *IMAGENET_STATISTICS),
    "CIFAR-100": Preprocessing(1, *CIFAR_STATISTICS),
    "CIFAR-10": Preprocessing(1, (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),
    "MNIST": Preprocessing(1, (0.1307,) * 3, (0.3081,) * 3),
    "Caffe": Preprocessing(255, (123.68, 116.779, 103.939)),
}

GEOMETRIES = {
    "centre crop, 87.5%": Geometry(crop=CENTRE_CROP),
    "centre crop, 87.5%, bicubic": Geometry(crop=CENTRE_CROP, interpolation="bicubic"),
    "centre crop, whole": Geometry(crop=1),
    "squash": Geometry("squash"),
    "squash, nearest": Geometry("squash", interpolation="nearest"),
}
SCREENING_IMAGES = 48
CONFIRMING_IMAGES = 256
# Conventions that differ by less than this are interchangeable.
CLEAR_LEAD = 0.02


def candidates(model: OnnxClassifier) -> dict[str, Preprocessing]:
    """The conventions that the model's input can take, in either channel order."""
    grey = model.signature.channels == 1
    fitting = {
        name: convention
        for name, convention in CONVENTIONS.items()
        if not convention.misfit(model.signature) and (grey or name != "MNIST")
    }
    swapped = {f"{name}, BGR": replace(plain, bgr=True) for name, plain in fitting.items()}
    return fitting if grey else fitting | swapped


def correct_under(
    model: OnnxClassifier, preprocessing: Preprocessing, pixels: np.ndarray, truth: np.ndarray
) -> np.ndarray:
    """A convention that makes the model overflow is simply wrong about that image."""
    outputs = model.outputs(pixels, preprocessing)
    usable = np.isfinite(outputs.max(1))
    return usable & (model.decide(np.where(usable[:, None], outputs, 0)) == truth)


def geometries(images: ImageSet, size: Size) -> dict[str, Geometry]:
    """No others, if the images already have the model's size."""
    sizes = {images.open(int(index)).size[::-1] for index in spread(np.arange(len(images)), 16)}
    return {} if sizes == {size} and images.geometry.crop is None else GEOMETRIES


def find_better(
    model: OnnxClassifier,
    images: ImageSet,
    truth: np.ndarray,
    size: Size,
    settings: EvaluationSettings,
) -> BetterPreprocessing | None:
    """A way that clearly beats the one in use. `truth` is −1 outside the learned classes."""
    known = np.flatnonzero(truth >= 0)
    sample = known[interleave(truth[known], seed=0)[:CONFIRMING_IMAGES]]
    images, truth = images.select(sample).fitted_by(own := model.io.geometry), truth[sample]
    options = list(dict.fromkeys([model.preprocessing, *candidates(model).values()]))
    # Where its owner gave the geometry, a more accurate one would still not be the deployed one.
    is_given = model.metadata or (model.published and model.published.io.crop)
    shapes = list(dict.fromkeys([own, *({} if is_given else geometries(images, size)).values()]))

    @cache
    def pixels(shape: int, count: int) -> np.ndarray:
        return images.fitted_by(shapes[shape]).read(np.arange(min(count, len(images))), size)

    @cache
    def correct(option: int, shape: int, count: int = SCREENING_IMAGES) -> np.ndarray:
        return correct_under(model, options[option], pixels(shape, count), truth[:count])

    def compute() -> np.ndarray:
        """The best rival, then whether it and the way in use got each image right."""
        option = 0 if correct(0, 0).all() else _screen(options, lambda n: correct(n, 0).sum())
        shape = max(range(len(shapes)), key=lambda n: correct(option, n).sum())
        if not (option or shape):
            return np.zeros(2, int)
        hits = correct(option, shape, len(truth)), correct(0, 0, len(truth))
        return np.concatenate([[option, shape], *hits])

    seen = [
        hashlib.sha256(pixels(n, SCREENING_IMAGES).data).hexdigest() for n in range(len(shapes))
    ]
    what = "conventions", [o.flags() for o in options], seen, truth.tolist()
    everything = hashlib.sha256(pixels(0, len(truth)).data).hexdigest()
    found = remembered(model, settings, everything, what, compute)
    theirs, ours = np.split(found[2:].astype(bool), 2)
    if not len(ours) or paired_difference(theirs, ours)[0] <= CLEAR_LEAD:
        return None
    flags = options[found[0]].flags(replacing=model.preprocessing), shapes[found[1]].flags(own)
    return BetterPreprocessing(
        flags=" ".join(filter(None, flags)),
        accuracy=theirs.mean(),
        current_accuracy=ours.mean(),
        images=len(truth),
    )


def _screen(options: list[Preprocessing], score: Callable[[int], int]) -> int:
    """The best rival of option 0, or 0 if none does better. Only the leaders try both orders."""
    scores = {n: score(n) for n, option in enumerate(options) if option.bgr == options[0].bgr}
    for leader in sorted(scores, key=lambda n: -scores[n])[:2]:
        swapped = replace(options[leader], bgr=not options[0].bgr)
        if swapped in options:
            scores[options.index(swapped)] = score(options.index(swapped))
    return max(scores, key=lambda n: scores[n])
