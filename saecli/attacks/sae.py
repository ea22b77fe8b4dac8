"""SAE: the two terms of its Semantic Correction Module, on filtered and augmented images."""

import torch
import torch.nn.functional as F
from torch import Tensor

from saecli.attacks.filtering import below_sigma, target_similarity
from saecli.attacks.materials import Materials
from saecli.attacks.semantics import Directions
from saecli.attacks.settings import AttackSettings, Probability
from saecli.attacks.universal import Term, Universal
from saecli.models.adaptation import through_defense
from saecli.models.surrogate import Surrogate


def sae(materials: Materials, settings: AttackSettings, target: int) -> Universal:
    surrogate, keep = materials.surrogate, materials.out_of_distribution()
    terms, clip_scores = [surrogate_term(surrogate, target, settings)], None
    if settings.uses_clip:
        semantics = materials.semantics
        clip_scores = semantics.images @ semantics.labels[target]
        terms.insert(0, clip_term(materials.directions, target, settings.clip_weight))
    if settings.filter:
        pool, listener = materials.pool, materials.listener
        similarity = target_similarity(surrogate, pool, target, clip_scores, listener)
        keep[keep] = below_sigma(similarity[keep], settings.sigma, listener)
    return Universal(terms, materials.pool.size, settings, keep)


def clip_term(directions: Directions, target: int, weight: float) -> Term:
    labels = directions.labels
    others = (labels.sum(0) - labels[target]) / (len(labels) - 1)

    def loss(images: Tensor, indices: Tensor) -> Tensor:
        moved, own = directions.moved(images, indices), directions.own_text(indices)
        return direction_loss(moved, labels[target] - own, others - own)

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
