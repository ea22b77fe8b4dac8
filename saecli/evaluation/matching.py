"""Matching the data's classes to a model's outputs, by name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property, lru_cache

import numpy as np

from cil_export.common.errors import InputError
from cil_export.common.images import Geometry, Size
from cil_export.common.keys import key_of
from saecli.common.names import NameIndex, listing, match_classes, name_key
from saecli.data.dataset import UNLABELLED, ImageSet
from saecli.evaluation.result import LeftOut
from saecli.models.classifier import OnnxClassifier

NEAR_SPELLING = 0.85  # as ant and ants are, but not house and mouse
MOST_STRAYS_COMPARED = 1000


@dataclass(frozen=True)
class Outputs:
    """What a model's outputs mean. It outlives the model's session."""

    names: tuple[str, ...]  # with the classes of later models at the end
    classes: tuple[str, ...]
    learned: np.ndarray
    size: Size | None  # of its input
    geometry: Geometry
    task: int | None
    may_tie: bool = False

    @classmethod
    def of(cls, model: OnnxClassifier) -> "Outputs":
        return cls(
            model.names(),
            model.classes(),
            model.learned(),
            model.signature.size,
            model.io.geometry,
            model.metadata.task if model.metadata else None,
            model.may_tie,
        )

    @cached_property
    def sha256(self) -> str:
        """Of the learned classes, in any order."""
        return key_of(sorted(name_key(self.classes[output]) for output in self.learned))

    @property
    def learned_names(self) -> list[str]:
        return [self.classes[output] for output in self.learned]

    def output_of(self, name: str) -> int:
        """−1 if it has no such output."""
        position = NameIndex(self.names).position(name)
        return position if position is not None and position < len(self.classes) else -1

    def outputs_of(self, names: Sequence[str]) -> list[int]:
        return [output for output in map(self.output_of, names) if output >= 0]

    def outputs_for(self, classes: tuple[str, ...]) -> np.ndarray:
        """For each of another release's classes, or −1."""
        return _matched(classes, self.classes)

    def has_learned(self, name: str) -> bool:
        return self.output_of(name) in self.learned

    def can_serve(self, classes: Sequence[str]) -> bool:
        """A goal that names those classes."""
        return not classes or any(map(self.has_learned, classes))

    def name_of(self, output: int) -> str:
        return self.classes[output] if output >= 0 else "no answer"

    def truth(self, images: ImageSet) -> np.ndarray:
        """Each image's right answer, or −1 if the model hasn't learned its class."""
        outputs = _matched(images.class_names, self.names)
        return np.where(np.isin(outputs, self.learned), outputs, -1)[images.labels]

    def without_images(self, images: ImageSet) -> list[str]:
        """Its learned classes that have none."""
        return [self.classes[output] for output in np.setdiff1d(self.learned, self.truth(images))]


@lru_cache(maxsize=16)
def _matched(classes: tuple[str, ...], names: tuple[str, ...]) -> np.ndarray:
    return np.array([*match_classes(classes, names), -1])


def is_of(images: ImageSet, classes: Sequence[str]) -> np.ndarray:
    labels = map(NameIndex(images.class_names).position, classes)
    return np.isin(images.labels, [label for label in labels if label is not None])


def missing_classes(models: Sequence[Outputs], images: ImageSet) -> list[str]:
    """The learned classes that have no image. It is an error if that is all of them."""
    learned: dict[str, bool] = {}
    for outputs in models:
        present = set(outputs.truth(images).tolist())
        learned |= {outputs.classes[output]: output in present for output in outputs.learned}
    if not any(learned.values()):
        theirs = f"Its classes are {listing(images.class_names, 5)}" if images.class_names else ""
        raise InputError(
            f"{images.origin} has no image of the model's classes ({listing(list(learned), 5)}). "
            f"{theirs or 'It has no class folders or labels'}. Correct --labels or --dataset, "
            "or measure ASR alone with evaluate --unlabelled."
        )
    return [name for name, present in learned.items() if not present]


def left_out(models: Sequence[Outputs], images: ImageSet, unlabelled: int) -> LeftOut:
    """What the user gave that matches no name of any model's, not even a later one."""
    is_named = np.any([_matched(images.class_names, outputs.names) >= 0 for outputs in models], 0)
    present = np.unique(images.labels[images.labels != UNLABELLED])
    strays = [images.class_names[label] for label in present if not is_named[label]]
    learned = {name_key(name): name for outputs in models for name in outputs.learned_names}
    misspelt = {}
    for stray in strays[:MOST_STRAYS_COMPARED]:
        for close in get_close_matches(name_key(stray), learned, 1, NEAR_SPELLING):
            if re.findall(r"\d+", close) == re.findall(r"\d+", name_key(stray)):
                misspelt[stray] = learned[close]
    return LeftOut(
        unlabelled=unlabelled, unread=images.unread, strays=listing(strays), misspelt=misspelt
    )
