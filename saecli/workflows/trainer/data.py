"""The images that retraining learns from."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from cil_export.common.errors import InputError
from cil_export.common.images import Size
from saecli.common.names import listing
from saecli.data.copies import apart_from
from saecli.data.dataset import ImageSet, ranks
from saecli.evaluation.matching import Outputs

FEW_IMAGES = 100
HELD_OUT_SHARE, FEWEST_HELD_OUT, MOST_HELD_OUT = 0.1, 64, 1000


class TrainingData(NamedTuple):
    labelled: ImageSet
    unlabelled: ImageSet


def training_data(
    outputs: Outputs,
    size: Size,
    train: ImageSet,
    test: ImageSet,
    public: ImageSet | None,
    most: int,
) -> TrainingData:
    """The best unlabelled images are training ones of no learned class; else the `public` ones."""
    train = train.fitted_by(outputs.geometry)
    unscored = partial(apart_from, scored=test, size=size)
    is_known = outputs.truth(train) >= 0
    known = unscored(_capped(train.select(is_known), max(most, len(outputs.learned))))
    if not len(known):
        raise InputError(f"{train.origin} has no training images beside its test images.")
    _require_every_class(outputs, known)
    unlabelled = unscored(train.select(~is_known).sample(most // 4, 0))
    if len(unlabelled) < FEW_IMAGES and public is not None:
        unlabelled = unscored(public.fitted_by(outputs.geometry).sample(most // 4, 0))
    return TrainingData(known, unlabelled if len(unlabelled) else known)


def _require_every_class(outputs: Outputs, train: ImageSet) -> None:
    absent = outputs.without_images(train)
    if absent:
        raise InputError(
            f"{train.origin} has no training images of {listing(absent)}, and training would "
            "make the model forget them. Add some of every class."
        )


def with_some_held_out(data: TrainingData) -> tuple[TrainingData, ImageSet]:
    """And the images to try a round on. If too few can be spared, they are trained on as well."""
    images, rank = data.labelled, ranks(data.labelled)
    sizes = np.bincount(images.labels)[images.labels]
    most = math.ceil(MOST_HELD_OUT / len(np.unique(images.labels)))
    is_held = rank < np.minimum(HELD_OUT_SHARE * sizes, most).astype(int)
    if is_held.sum() < FEWEST_HELD_OUT:
        return data, images.select(rank < np.minimum(sizes / 2, most))
    unlabelled = images.select(~is_held) if data.unlabelled is images else data.unlabelled
    tried = images.select(is_held | (rank == 0))  # a class that can spare none lends one
    return TrainingData(images.select(~is_held), unlabelled), tried


def _capped(images: ImageSet, most: int) -> ImageSet:
    """The cap falls on the large classes, so a class of few images keeps them all."""
    return images.select(np.sort(np.argsort(ranks(images), kind="stable")[:most]))
