"""SAE: the two terms of its Semantic Correction Module, on filtered and augmented images."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cil_export.common.events import Listener, Message
from saecli.attacks.filtering import below_sigma, choose_sigma, target_similarity
from saecli.attacks.first_model import FirstModel
from saecli.attacks.pool import Pool
from saecli.attacks.semantics import Semantics, out_of_distribution
from saecli.attacks.settings import AttackSettings, Probability
from saecli.attacks.universal import Term, Universal

MOSTLY_OFF = 0.05  # the mean sigmoid. Training on a softmax leaves it far higher


def sae(
    settings: AttackSettings,
    target: int,
    pool: Pool,
    model: FirstModel,
    semantics: Semantics | None,
    listener: Listener,
) -> Universal:
    bce = settings.bce or choose_bce(model, pool)
    listener(Message(f"The BCE is taken on the {bce}."))
    facts: dict[str, object] = {"bce": bce}
    terms, clip_scores = [surrogate_term(model, target, settings.surrogate_weight, bce)], None
    if semantics:
        terms.insert(0, clip_term(semantics, target, settings.clip_weight))
        if semantics.sampling.among is None:  # or it would have to embed the rest for this alone
            clip_scores = semantics.images @ semantics.labels[target]
    keep = out_of_distribution(pool, semantics)
    if settings.filter:
        similarity = target_similarity(model.surrogate, pool, target, clip_scores, listener)
        sigma = settings.sigma
        if sigma is None:
            sigma = choose_sigma(similarity[keep], listener)
        keep[keep] = below_sigma(similarity[keep], sigma, listener)
        facts["sigma"] = sigma
    learner = Universal(terms, pool.size, settings, keep)
    learner.facts = facts
    return learner


def choose_bce(model: FirstModel, pool: Pool) -> Probability:
    """Unless f_1 was trained for it, a sigmoid spends itself on pushing other classes down."""
    if model.head.problem_type == "multi-label":
        return "sigmoid"
    batch = model.surrogate.batch
    logits = pool.map(lambda images: model.answer(images).logits, batch, "", among=pool.some())
    return "sigmoid" if logits.sigmoid().mean() < MOSTLY_OFF else "softmax"


def clip_term(semantics: Semantics, target: int, weight: float) -> Term:
    labels = semantics.labels
    others = (labels.sum(0) - labels[target]) / (len(labels) - 1)

    def loss(images: Tensor, indices: Tensor) -> Tensor:
        moved, class_text = semantics.moved(images, indices), semantics.own_text(indices)
        return direction_loss(moved, labels[target] - class_text, others - class_text)

    return semantics.term(weight, loss)


def direction_loss(moved: Tensor, to_target: Tensor, to_others: Tensor) -> Tensor:
    return F.softplus(F.cosine_similarity(moved, to_others) - F.cosine_similarity(moved, to_target))


def surrogate_term(model: FirstModel, target: int, weight: float, bce: Probability) -> Term:
    def loss(images: Tensor, indices: Tensor) -> Tensor:
        logits = model.answer(images, every_output=True).logits
        return binary_cross_entropy(logits, target, bce)

    return Term("surrogate", weight, loss)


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
