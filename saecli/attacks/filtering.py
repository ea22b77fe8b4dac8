"""SAE's filter: drop POOD images that f_1 already sees as close to the target."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cil_export.errors import InputError
from cil_export.events import Listener
from saecli.attacks.pool import Pool
from saecli.models.surrogate import Surrogate

GUIDES = 32


def target_similarity(
    surrogate: Surrogate, pool: Pool, target: int, clip_scores: Tensor | None, listener: Listener
) -> np.ndarray:
    """The cosine between each image's features and the mean features of the guide images."""
    if surrogate.features_name is None:
        raise InputError(
            "The model has no final linear layer whose input the filter could use. "
            "Name that tensor with --features, or give --no-filter."
        )

    def describe(images: Tensor) -> Tensor:
        logits, features = surrogate(images)
        score = logits.log_softmax(1) if clip_scores is None else logits
        return torch.cat([score[:, target, None], features], 1)

    described = pool.map(describe, max(surrogate.batch, 32), "Filtering POOD images", listener)
    features = described[:, 1:]
    centre = features[choose_guides(described[:, 0], clip_scores)].mean(0)
    return F.cosine_similarity(features, centre[None]).numpy()


def choose_guides(model_scores: Tensor, clip_scores: Tensor | None) -> Tensor:
    """The POOD images that look most like the target, by their summed ranks."""
    judges = [model_scores] if clip_scores is None else [model_scores, clip_scores]
    ranks = torch.stack(judges).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    return ranks.sum(0).argsort(stable=True)[: max(1, min(GUIDES, len(model_scores) // 4))]
