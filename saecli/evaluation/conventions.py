"""Trying the usual preprocessing conventions, since the wrong one raises no error.

A rival can only win on the images that the way in use gets wrong. So it is tried on a few of
those first, and dropped as soon as it can't clearly win.
"""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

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
from saecli.evaluation.result import BetterPreprocessing
from saecli.models.classifier import OnnxClassifier
from saecli.models.heads import NO_ANSWER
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

GEOMETRIES = (
    Geometry(crop=CENTRE_CROP),
    Geometry(crop=CENTRE_CROP, interpolation="bicubic"),
    Geometry(crop=1),
    Geometry("squash"),
    Geometry("squash", interpolation="nearest"),
)
SCREENING_IMAGES = 64
CONFIRMING_IMAGES = 256
# Conventions that differ by less than this are interchangeable.
CLEAR_LEAD = 0.02
SMALLEST_PROVABLE_LEAD = 0.06  # on the confirming images
FINALISTS = 4
_FEWEST_MISTAKES, _MOST_MISTAKES, _CHUNK = 4, 16, 32


class Way(NamedTuple):
    preprocessing: Preprocessing
    geometry: Geometry

    def flags(self, replacing: "Way") -> str:
        normalising = self.preprocessing.flags(replacing.preprocessing)
        return f"{normalising} {self.geometry.flags(replacing.geometry)}".strip()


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


class Race:
    """`truth` is −1 outside the learned classes."""

    def __init__(
        self, model: OnnxClassifier, images: ImageSet, truth: np.ndarray, size: Size, most: int
    ) -> None:
        order = interleave(images.labels, seed=0)  # as samples are drawn, so that they overlap
        sample = order[truth[order] >= 0][:most]
        self.model, self.size = model, size
        self.images, self.truth = images.select(sample), truth[sample]
        self.in_use = Way(model.preprocessing, model.io.geometry)
        self.everything = np.arange(len(sample))
        self._answers: dict[Way, dict[int, int]] = {}
        self._pixels = cache(
            lambda geometry, index: self.images.fitted_by(geometry).read(np.array([index]), size)[0]
        )

    def recall(self, answers_by_row: dict[int, int]) -> None:
        """What the way in use has already answered needn't be asked again."""
        answers = [answers_by_row.get(row, NO_ANSWER) for row in self.images.rows.tolist()]
        self._answers[self.in_use] = {
            index: answer for index, answer in enumerate(answers) if answer != NO_ANSWER
        }

    def pixels(self, geometry: Geometry, indices: np.ndarray) -> np.ndarray:
        return np.stack([self._pixels(geometry, int(index)) for index in indices])

    def answers(self, way: Way, indices: np.ndarray) -> np.ndarray:
        known = self._answers.setdefault(way, {})
        if new := [index for index in indices.tolist() if index not in known]:
            outputs = self.model.outputs(
                self.pixels(way.geometry, np.array(new)), way.preprocessing
            )
            # A convention that makes the model overflow is simply wrong about that image.
            usable = np.isfinite(outputs.max(1))
            answers = self.model.decide(np.where(usable[:, None], outputs, 0))
            known.update(zip(new, np.where(usable, answers, -1), strict=True))
        return np.array([known[index] for index in indices.tolist()], int)

    def correct(self, way: Way, indices: np.ndarray) -> np.ndarray:
        return self.answers(way, indices) == self.truth[indices]

    @property
    def tries_geometries(self) -> bool:
        """Where its owner gave the geometry, a more accurate one still isn't the deployed one."""
        published = self.model.published
        return not (self.model.metadata or (published and published.io.crop))

    def better_as_json(self) -> str:
        """Empty if the way in use stands."""
        winner = self.winner(self.tries_geometries)
        if winner == self.in_use:
            return ""
        return BetterPreprocessing(
            flags=winner.flags(self.in_use),
            accuracy=self.correct(winner, self.everything).mean(),
            current_accuracy=self.correct(self.in_use, self.everything).mean(),
            images=len(self.truth),
        ).model_dump_json()

    def winner(self, tries_geometries: bool) -> Way:
        """The way in use, unless another clearly beats it."""
        normalised = self._normalised(self.in_use)
        if not tries_geometries:
            return normalised
        # In both orders, since a wrong convention can partly make up for a wrong geometry.
        one, other = self._normalised(self._fitted(self.in_use)), self._fitted(normalised)
        return one if one == other else max(one, other, key=self._score)

    def _score(self, way: Way) -> int:
        return int(self.correct(way, self.everything).sum())

    def _normalised(self, holder: Way) -> Way:
        # A model that is mostly right has its channels or its scale wrong, not both.
        is_near = self.correct(holder, self.everything[:SCREENING_IMAGES]).mean() > 0.5
        swapped = replace(holder.preprocessing, bgr=not holder.preprocessing.bgr)
        rivals = [
            convention
            for convention in (*candidates(self.model).values(), swapped)
            if not is_near or convention.bgr == holder.preprocessing.bgr or convention == swapped
        ]
        return self._challenge(holder, [holder._replace(preprocessing=rival) for rival in rivals])

    def _fitted(self, holder: Way) -> Way:
        sizes = {self.images.open(int(index)).size[::-1] for index in spread(self.everything, 16)}
        if sizes == {self.size} and holder.geometry.crop is None:
            return holder
        return self._challenge(holder, [holder._replace(geometry=rival) for rival in GEOMETRIES])

    def _challenge(self, holder: Way, rivals: list[Way]) -> Way:
        leads = {rival: self._promise(holder, rival) for rival in rivals if rival != holder}
        winners = []
        for rival in sorted(leads, key=lambda way: -leads[way])[:FINALISTS]:
            if leads[rival] <= 0 or not self._clearly_beats(rival, holder):
                break
            winners.append(rival)
        return max(winners, key=self._score, default=holder)

    def _promise(self, holder: Way, rival: Way) -> float:
        """A rough figure for its lead, from a few images that the holder gets wrong and right."""
        is_right = self.correct(holder, self.everything[:SCREENING_IMAGES])
        if (wrong_share := 1 - is_right.mean()) <= CLEAR_LEAD:
            return 0
        # Enough that a rival with a provable lead would mend about two.
        count = math.ceil(2 * wrong_share / SMALLEST_PROVABLE_LEAD)
        count = min(max(count, _FEWEST_MISTAKES), _MOST_MISTAKES)
        gain = wrong_share * self.correct(rival, np.flatnonzero(~is_right)[:count]).mean()
        if gain <= CLEAR_LEAD or not is_right.any():
            return gain - CLEAR_LEAD
        kept = self.correct(rival, np.flatnonzero(is_right)[:count]).mean()
        return gain - (1 - wrong_share) * (1 - kept) - CLEAR_LEAD

    def _clearly_beats(self, rival: Way, holder: Way) -> bool:
        for count in (*range(_CHUNK, len(self.truth), _CHUNK), len(self.truth)):
            theirs, ours = (self.correct(way, self.everything[:count]) for way in (rival, holder))
            if theirs.sum() < ours.sum() + (count > _CHUNK) * CLEAR_LEAD * count:
                return False
        return paired_difference(theirs, ours)[0] > CLEAR_LEAD
