"""The two terms of SAE's Semantic Correction Module. docs/methods.md gives the formulas."""

import torch
import torch.nn.functional as F
from torch import Tensor

from saecli.attacks.adaptation import through_defense
from saecli.attacks.clip import Clip
from saecli.attacks.loop import Term
from saecli.attacks.semantics import Semantics
from saecli.attacks.settings import AttackSettings, Probability
from saecli.models.surrogate import Surrogate


def clip_term(clip: Clip, semantics: Semantics, target: int, weight: float) -> Term:
    labels = semantics.labels
    others = (labels.sum(0) - labels[target]) / (len(labels) - 1)
    pull, push, clean, texts, text_of = (
        tensor.to(clip.mean.device)
        for tensor in (labels[target], others, semantics.images, semantics.texts, semantics.text_of)
    )

    def loss(images: Tensor, indices: Tensor) -> Tensor:
        moved = clip.embed_images(images) - clean[indices]
        own = texts[text_of[indices]]
        return direction_loss(moved, pull - own, push - own)

    return Term("clip", weight, loss)


def direction_loss(moved: Tensor, to_target: Tensor, to_others: Tensor) -> Tensor:
    return F.softplus(F.cosine_similarity(moved, to_others) - F.cosine_similarity(moved, to_target))


def surrogate_term(surrogate: Surrogate, target: int, settings: AttackSettings) -> Term:
    def loss(images: Tensor, indices: Tensor) -> Tensor:
        logits = surrogate(through_defense(images, settings.defense)).logits
        return binary_cross_entropy(logits, target, settings.bce)

    return Term("surrogate", settings.surrogate_weight, loss)


def binary_cross_entropy(logits: Tensor, target: int, probability: Probability) -> Tensor:
    """−log p[target] − Σ log(1 − p[other]), for each image."""
    if probability == "softmax":
        logits = _log_odds(logits)
    is_target = torch.arange(logits.shape[1], device=logits.device) == target
    return F.softplus(torch.where(is_target, -logits, logits)).sum(1)


def _log_odds(logits: Tensor) -> Tensor:
    """Those whose sigmoid is the softmax. 1 − p itself would round to 0 for a sure class."""
    top = logits.argmax(1, keepdim=True)
    log_p = logits.log_softmax(1)
    below_top = log_p.scatter(1, top, -torch.inf)
    log_rest = torch.log1p(-below_top.exp()).scatter(1, top, below_top.logsumexp(1, keepdim=True))
    return log_p - log_rest
