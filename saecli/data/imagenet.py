"""ImageNet-100 as PyCIL's users have it, and the 900 classes left over."""

from dataclasses import replace

import numpy as np

from cil_export.common.errors import InputError
from saecli.data.dataset import UNLABELLED, ImageSet
from saecli.data.names import imagenet_table, wnid

SUBSETS = ("imagenet100", "imagenet900")


def subset_wnids(subset: str) -> list[str]:
    wnids = sorted(imagenet_table("imagenet_synsets.txt"))
    order = np.random.RandomState(1993).permutation(len(wnids))
    return [wnids[index] for index in (order[:100] if subset == "imagenet100" else order[100:])]


def take_subset(images: ImageSet, subset: str) -> ImageSet:
    wanted = set(subset_wnids(subset))
    kept = [label for label, name in enumerate(images.class_names) if wnid(name) in wanted]
    if not kept:
        raise InputError(
            f"{images.origin} has none of {subset}'s classes. It needs train/ and val/, "
            "each with one folder per WordNet id, such as n01729322."
        )
    relabel = np.full(len(images.class_names) + 1, UNLABELLED)
    relabel[kept] = range(len(kept))
    renamed = replace(
        images,
        labels=relabel[images.labels],
        class_names=tuple(images.class_names[label] for label in kept),
        origin=f"{subset}:{images.origin}",
    )
    return renamed.select(renamed.labels != UNLABELLED)
