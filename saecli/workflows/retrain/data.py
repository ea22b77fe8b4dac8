"""The images that retraining learns from, and those that tell it when to stop."""

from typing import NamedTuple

import numpy as np

from cil_export.common.errors import InputError
from saecli.attacks.attacker import attacked_size
from saecli.data.dataset import ImageSet, by_class, image_hashes, interleave
from saecli.data.names import listing
from saecli.evaluation.matching import Outputs
from saecli.models.classifier import OnnxClassifier

VALIDATION_SHARE = 0.1  # of a class; half that if it has few images
MOST_VALIDATION_IMAGES = 1000
FEW_IMAGES = 100


class TrainingData(NamedTuple):
    labelled: ImageSet
    validation: ImageSet
    unlabelled: ImageSet


def split_data(
    model: OnnxClassifier, train: ImageSet, test: ImageSet, public: ImageSet | None, most: int
) -> TrainingData:
    """The best unlabelled images are training ones of no learned class; else the `public` ones."""
    outputs, size = Outputs.of(model), attacked_size(model)
    train = train.fitted_by(outputs.geometry)
    scored = set(image_hashes(test.fitted_by(outputs.geometry), size))

    def unscored(images: ImageSet) -> ImageSet:
        hashes = image_hashes(images, size)
        return images.select(np.array([own not in scored for own in hashes], bool))

    is_known = outputs.truth(train) >= 0
    known = unscored(_capped(train.select(is_known), max(most, len(outputs.learned))))
    if not len(known):
        raise InputError(f"{train.origin} has no training images beside its test images.")
    require_every_class(model, known)
    labelled, held = _hold_out(known)

    # An audit scores images of other classes too, and those are the easiest to turn.
    is_other = outputs.truth(test) < 0
    wanted = min(most // 4, round(len(held) * is_other.sum() / max(1, (~is_other).sum())))
    others = unscored(train.select(~is_known).sample(most // 4 + wanted, 0))
    held_others, spare = np.split(interleave(others.labels, 0), [min(wanted, len(others) // 2)])
    validation = train.select(np.isin(train.rows, [*held.rows, *others.rows[held_others]]))
    unlabelled = others.select(spare)
    if len(unlabelled) < FEW_IMAGES and public is not None:
        unlabelled = unscored(public.fitted_by(outputs.geometry).sample(most // 4, 0))
    return TrainingData(labelled, validation, unlabelled if len(unlabelled) else labelled)


def require_every_class(model: OnnxClassifier, train: ImageSet) -> None:
    outputs = Outputs.of(model)
    absent = np.setdiff1d(outputs.learned, outputs.truth(train))
    if len(absent):
        raise InputError(
            f"{train.origin} has no training images of "
            f"{listing([outputs.classes[output] for output in absent])}, and training would "
            "make the model forget them. Add some of every class."
        )


def _capped(images: ImageSet, most: int) -> ImageSet:
    """The cap falls on the large classes, so a class of few images keeps them all."""
    order, rank = interleave(images.labels, 0), np.empty(len(images))
    for places in by_class(images.labels[order]):
        rank[order[places]] = np.arange(len(places))
    return images.select(np.sort(np.argsort(rank, kind="stable")[:most]))


def _hold_out(images: ImageSet) -> tuple[ImageSet, ImageSet]:
    share = min(VALIDATION_SHARE, MOST_VALIDATION_IMAGES / len(images))
    is_held = np.zeros(len(images), bool)
    for members in by_class(images.labels):
        own_share = share if len(members) >= FEW_IMAGES else share / 2
        is_held[members[: int(own_share * len(members))]] = True
    return images.select(~is_held), images.select(is_held)
