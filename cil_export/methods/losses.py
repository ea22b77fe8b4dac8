"""Losses that several methods share."""

import torch.nn.functional as F
from torch import Tensor

TEMPERATURE = 2


def soften(logits: Tensor) -> Tensor:
    return F.softmax(logits / TEMPERATURE, dim=1)


def distillation(logits: Tensor, soft_targets: Tensor) -> Tensor:
    """Over the teacher's classes only, and without the T² factor, as in PyCIL."""
    return F.cross_entropy(logits[:, : soft_targets.shape[1]] / TEMPERATURE, soft_targets)


def blended_loss(logits: Tensor, teacher_logits: Tensor, labels: Tensor) -> Tensor:
    """Distillation weighs as much as the old classes' share, cross-entropy the rest."""
    share = teacher_logits.shape[1] / logits.shape[1]
    kept = distillation(logits, soften(teacher_logits))
    return (1 - share) * F.cross_entropy(logits, labels) + share * kept
