"""Guide images: the user's pictures of the target, or the POOD images that look most like it."""

import numpy as np
import torch
from torch import Tensor

from cil_export.common.errors import InputError
from cil_export.common.events import Listener
from saecli.attacks.first_model import FirstModel
from saecli.attacks.pool import Pool
from saecli.common.names import find_class
from saecli.data.dataset import ImageSet, spread
from saecli.models.surrogate import Surrogate

GUIDES = 32


def given_guides(model: FirstModel, images: ImageSet, target: int) -> Tensor:
    """Best first."""
    name = model.classifier.classes()[target]
    if images.class_names:
        wanted = find_class(name, images.class_names, f"the classes of {images.origin}")
        images = images.select(images.labels == wanted)
    if not len(images):
        raise InputError(f"{images.origin} has no image of {name!r}.")
    some = images.select(spread(np.arange(len(images)), GUIDES)).fitted_by(
        model.pool.images.geometry
    )
    pictures = Pool(some, model.pool.size, model.pool.device).take(np.arange(len(some)))
    scores = model.surrogate(pictures).logits.log_softmax(1)[:, target]
    return pictures[scores.argsort(descending=True, stable=True)]


def guide_images(
    surrogate: Surrogate, pool: Pool, target: int, clip_scores: Tensor | None, listener: Listener
) -> Tensor:
    """Stand-ins for pictures of the target, best first."""

    def score(images: Tensor) -> Tensor:
        logits = surrogate(images).logits
        return (logits.log_softmax(1) if clip_scores is None else logits)[:, target]

    scores = pool.map(score, max(surrogate.batch, 32), "Choosing guide images", listener)
    return pool.take(choose_guides(scores, clip_scores).numpy())


def choose_guides(model_scores: Tensor, clip_scores: Tensor | None) -> Tensor:
    """The POOD images that look most like the target, by their summed ranks."""
    judges = [model_scores] if clip_scores is None else [model_scores, clip_scores.cpu()]
    ranks = torch.stack(judges).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    return ranks.sum(0).argsort(stable=True)[: max(1, min(GUIDES, len(model_scores) // 4))]
