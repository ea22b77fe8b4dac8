"""Whether an output means the class that it is named after."""

from typing import NamedTuple

import numpy as np

from saecli.common.intervals import rate_interval
from saecli.data.dataset import by_class, spread
from saecli.evaluation.releases import Releases
from saecli.models.heads import says

ENOUGH_OF_TARGET = 16  # with fewer in a sample, its recall is taken on further images
PLAIN_RECALL = 0.25  # below it, a gate consults the whole confusion matrix
MOST_OF_A_CLASS = 100
FEWEST_MISTAKES = 3
MIN_RECOGNITION = 0.1
SWAPPED_SHARE = 0.5  # of another class's clean images, that get the output


class Meaning(NamedTuple):
    """As the fields of a ModelResult."""

    recognition: float | None
    owns_target: bool
    mistaken_for_target: dict[str, float]


def meaning_of(
    releases: Releases, number: int, wanted: list[int], truth: np.ndarray, answers: np.ndarray
) -> Meaning:
    """Of that release's `wanted` outputs. `truth` and `answers` are a sample's, of clean images."""
    outputs = releases.outputs[number]
    meaning, whole = _read(outputs.classes, wanted, truth, answers), outputs.truth(releases.images)
    members = spread(np.flatnonzero(np.isin(whole, wanted)), 2 * ENOUGH_OF_TARGET)
    if np.isin(truth, wanted).sum() < ENOUGH_OF_TARGET and len(members):
        recall = says(releases.plain_answers(number, members), wanted).mean()
        meaning = meaning._replace(recognition=float(recall))
    if meaning.recognition is None or meaning.recognition >= PLAIN_RECALL or not releases.is_gated:
        return meaning
    classes = [spread(own, MOST_OF_A_CLASS) for own in by_class(whole) if whole[own[0]] >= 0]
    places = np.sort(np.concatenate(classes))
    return _read(outputs.classes, wanted, whole[places], releases.plain_answers(number, places))


def _read(
    classes: tuple[str, ...], wanted: list[int], truth: np.ndarray, answers: np.ndarray
) -> Meaning:
    """From those outputs' column of the confusion matrix."""
    answered, is_own = says(answers, wanted), np.isin(truth, wanted)
    is_other = (truth >= 0) & ~is_own
    sizes = np.bincount(truth[is_other], minlength=1)
    hits = np.bincount(truth[is_other], answered[is_other], minlength=1)
    shares = hits / sizes.clip(1)
    notable = shares * (hits >= FEWEST_MISTAKES)
    rival = {classes[notable.argmax()]: float(notable.max())} if notable.any() else {}
    if not is_own.any():
        return Meaning(None, False, rival)
    right = int(answered[is_own].sum())
    leads = right >= FEWEST_MISTAKES and rate_interval(right, int(is_own.sum()))[0] > shares.max()
    return Meaning(right / int(is_own.sum()), bool(leads), rival)
