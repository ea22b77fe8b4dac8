"""The images that hardening trains on, and those that tell it when to stop."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cil_export.common.errors import InputError
from saecli.data.dataset import ImageSet, by_class, image_hashes, interleave
from saecli.data.names import listing
from saecli.evaluation.lineup import Lineup
from saecli.evaluation.matching import is_of

VALIDATION_SHARE = 0.1
MOST_VALIDATION_IMAGES = 1000
FEW_IMAGES = 100  # of a class. With fewer, unlabelled images have to stand in for it
MEMORY_SHARE = 0.1  # of the largest class's images. A class with fewer is only remembered
PROTECTED_SHARE = 0.25  # of the labelled images in a batch


class Material(NamedTuple):
    labelled: ImageSet
    validation: ImageSet
    unlabelled: ImageSet

    @property
    def class_sizes(self) -> list[int]:
        return list(map(len, by_class(self.labelled.labels)))

    @property
    def is_scarce(self) -> bool:
        return min(self.class_sizes) < FEW_IMAGES

    @property
    def is_memory(self) -> bool:
        return min(self.class_sizes) < MEMORY_SHARE * max(self.class_sizes)

    def balanced(self, protected: Sequence[str]) -> np.ndarray:
        """Positions in `labelled`, repeated so that a class of few images weighs as any other."""
        classes = by_class(self.labelled.labels)
        epoch = np.concatenate([np.resize(indices, max(map(len, classes))) for indices in classes])
        favoured = np.flatnonzero(is_of(self.labelled, protected))
        extra = round(PROTECTED_SHARE * len(epoch)) if len(favoured) else 0
        return np.concatenate([epoch, np.resize(favoured, extra)])


def gather(train: ImageSet, public: ImageSet, lineup: Lineup, most: int) -> Material:
    """The best unlabelled images are training ones of no learned class; else the `public` ones."""
    outputs, size = lineup.outputs[-1], lineup.shown_size(-1)
    scored = set(image_hashes(lineup.images.fitted_by(outputs.geometry), size))

    def unscored(images: ImageSet) -> ImageSet:
        images = images.fitted_by(outputs.geometry)
        return images.select(np.array([h not in scored for h in image_hashes(images, size)], bool))

    known = train.select(outputs.truth(train) >= 0)
    # The cap falls on the large classes, so a class of few images keeps them all.
    order, cap = interleave(known.labels, 0), max(1, most // len(outputs.learned))
    capped = [order[places[:cap]] for places in by_class(known.labels[order])]
    known = unscored(known.select(np.sort(np.concatenate(capped))))
    if not len(known):
        raise InputError(f"{train.origin} has no training images beside its test images.")
    if len(absent := np.setdiff1d(outputs.learned, outputs.truth(known))):
        raise InputError(
            f"{train.origin} has no training images of "
            f"{listing([outputs.classes[output] for output in absent])}, and hardening would "
            "make the model forget them. Add some of every class."
        )
    share = min(VALIDATION_SHARE, MOST_VALIDATION_IMAGES / len(known))
    is_held = np.zeros(len(known), bool)
    for members in by_class(known.labels):
        is_held[members[: round(share * len(members))]] = True
    labelled, held = known.select(~is_held), known.select(is_held)

    # An audit scores images of other classes too, and those are the easiest to turn.
    is_other = outputs.truth(lineup.sample) < 0
    wanted = min(most // 4, round(len(held) * is_other.sum() / max(1, (~is_other).sum())))
    others = unscored(train.select(outputs.truth(train) < 0).sample(most // 4 + wanted, 0))
    held_others, spare = np.split(interleave(others.labels, 0), [min(wanted, len(others) // 2)])
    validation = train.select(np.isin(train.rows, [*held.rows, *others.rows[held_others]]))
    unlabelled = (
        others.select(spare) if len(spare) >= FEW_IMAGES else unscored(public.sample(most // 4, 0))
    )
    return Material(labelled, validation, unlabelled if len(unlabelled) else labelled)
