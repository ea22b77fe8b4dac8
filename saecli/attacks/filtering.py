"""SAE's filter: drop POOD images that f_1 already sees as close to the target."""

import math

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message
from saecli.attacks.guides import guide_images
from saecli.attacks.pool import Pool
from saecli.models.surrogate import Surrogate

PAPER_SIGMA = 0.7
# δ overfits the few that are left below this share, and a weak δ reads as a robust model.
FEW_KEPT = 0.2


def require_features(surrogate: Surrogate, remedy: str = "") -> None:
    if surrogate.features_name is None:
        raise InputError(
            "The model has no final linear layer whose input the attack could use. "
            f"Name that tensor with --features{remedy}."
        )


def target_similarity(
    surrogate: Surrogate, pool: Pool, target: int, clip_scores: Tensor | None, listener: Listener
) -> np.ndarray:
    """The cosine between each image's features and the mean features of the guide images."""
    require_features(surrogate, ", or give --no-filter")
    # Two passes, since the features of a million images wouldn't fit in memory.
    guides = guide_images(surrogate, pool, target, clip_scores, listener)
    centre = surrogate.features(guides).mean(0, keepdim=True)

    def similarity(images: Tensor) -> Tensor:
        return F.cosine_similarity(surrogate.features(images), centre)

    return pool.map(similarity, max(surrogate.batch, 32), "Filtering POOD images", listener).numpy()


def choose_sigma(similarity: np.ndarray, listener: Listener) -> float:
    """The paper's if it leaves enough images. Features after a ReLU all have high cosines."""
    if np.mean(similarity <= PAPER_SIGMA) >= FEW_KEPT:
        return PAPER_SIGMA
    listener(Message(f"The paper's σ of {PAPER_SIGMA} leaves too few images, so σ is raised."))
    return math.ceil(1000 * float(np.median(similarity))) / 1000


def below_sigma(similarity: np.ndarray, sigma: float, listener: Listener) -> np.ndarray:
    kept = similarity <= sigma
    remedy = "Leave --sigma out, and it is chosen to keep enough."
    if not kept.any():
        raise InputError(f"No POOD image is left at σ = {sigma}. {remedy}")
    text = f"At σ = {sigma}, the filter kept {int(kept.sum()):,} of {len(kept):,} POOD images."
    few = bool(kept.mean() < FEW_KEPT)
    listener(Message(f"{text} So few may weaken the attack. {remedy}" if few else text, few))
    return kept
