"""Trying the usual preprocessing conventions, since the wrong one raises no error."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cil_export.common.images import CIFAR_STATISTICS, IMAGENET_STATISTICS
from saecli.common.intervals import paired_difference
from saecli.data.dataset import interleave
from saecli.evaluation.predictions import Predictor
from saecli.evaluation.result import BetterPreprocessing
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


def find_better(predictor: Predictor, truth: np.ndarray) -> BetterPreprocessing | None:
    """A convention that clearly beats the one in use. `truth` is −1 outside the learned classes."""
    model, known = predictor.model, np.flatnonzero(truth >= 0)
    sample = known[interleave(truth[known], seed=0)[:CONFIRMING_IMAGES]]
    options = list(dict.fromkeys([model.preprocessing, *candidates(model).values()]))

    def correct(option: int, count: int) -> np.ndarray:
        pixels = predictor.store.take(sample[:count])
        return correct_under(model, options[option], pixels, truth[sample[:count]])

    def compute() -> np.ndarray:
        """The best rival, then whether it and the convention in use got each image right."""
        rival = _screen(options, lambda option: correct(option, SCREENING_IMAGES).sum())
        if not rival:
            return np.zeros(1, int)
        return np.concatenate([[rival], correct(rival, len(sample)), correct(0, len(sample))])

    what = "conventions", [o.flags() for o in options], sample.tolist(), truth[sample].tolist()
    found = predictor.remembered(what, compute)
    theirs, ours = np.split(found[1:].astype(bool), 2)
    if not found[0] or paired_difference(theirs, ours)[0] <= CLEAR_LEAD:
        return None
    return BetterPreprocessing(
        flags=options[found[0]].flags(replacing=model.preprocessing),
        accuracy=theirs.mean(),
        current_accuracy=ours.mean(),
        images=len(sample),
    )


def _screen(options: list[Preprocessing], score: Callable[[int], int]) -> int:
    """The best rival of option 0, or 0 if none does better. Only the leaders try both orders."""
    scores = {n: score(n) for n, option in enumerate(options) if option.bgr == options[0].bgr}
    for leader in sorted(scores, key=lambda n: -scores[n])[:2]:
        swapped = replace(options[leader], bgr=not options[0].bgr)
        if swapped in options:
            scores[options.index(swapped)] = score(options.index(swapped))
    return max(scores, key=lambda n: scores[n])
