"""Our own attack, under SAE's threat model. docs/attacks.md gives the reasons for each part.

Logits are measured in units of their spread over the POOD images, so that the weights hold for
a model of any scale.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from cil_export.common.images import THUMBNAIL_SIDE, Size
from saecli.attacks.augmentation import UNCHANGED, draw_augmentation
from saecli.attacks.first_model import FirstModel
from saecli.attacks.pool import Pool
from saecli.attacks.semantics import Semantics, out_of_distribution
from saecli.attacks.settings import AttackSettings
from saecli.attacks.universal import TUNED_EPS, Term, Universal, rate_for_budget
from saecli.common.budget import LEVELS

BETAS = (0.9, 0.99)
AUGMENTATION_RANGE = 0.1
SOFTNESS = 0.67  # of the maximum that finds the runner-up
RUNNER_UP_WEIGHT = 0.2
COLOUR_WEIGHT = 9
COLOUR_WINDOW = 5
CLIP_WEIGHT = 5
LOOK_ALIKES = 3
LOOK_ALIKE_WEIGHT = 0.5
TUNED_SIDE = 32
MOST_RATE_FACTOR = 3


class Scaling(NamedTuple):
    """The constants were chosen on thumbnails, and follow the size and the budget above that."""

    augmented: float = 1  # the share of images
    colour_window: int = COLOUR_WINDOW
    rate_factor: float = 1

    @classmethod
    def of(cls, size: Size, eps: int) -> "Scaling":
        if max(size) <= THUMBNAIL_SIDE:
            return cls()
        # A large δ works through fine detail, which any warp or flip wipes out.
        larger = max(size) / TUNED_SIDE
        window = 2 * round(COLOUR_WINDOW // 2 * larger**0.5) + 1
        return cls(min(1, eps / TUNED_EPS / larger), window, min(larger, MOST_RATE_FACTOR))


class SaePlus(Universal):
    penalties = ("colour",)

    def __init__(
        self,
        settings: AttackSettings,
        target: int,
        pool: Pool,
        model: FirstModel,
        semantics: Semantics | None,
    ) -> None:
        scaling = Scaling.of(pool.size, settings.eps)
        colour_weight = settings.colour_weight * COLOUR_WEIGHT
        terms = [
            _surrogate_term(model, target, settings.surrogate_weight),
            Term("colour", colour_weight, lambda images, _: self._colour().expand(len(images))),
        ]
        if semantics:
            rivals = look_alikes(semantics.labels, target, model.learned)
            terms.insert(0, _clip_term(semantics, target, rivals, settings))
        super().__init__(terms, pool.size, settings, out_of_distribution(pool, semantics))
        self.scaling, self.variant = scaling, None if scaling == Scaling() else scaling

    def optimisers(self, rate: float) -> list[Optimizer]:
        rate = rate_for_budget(rate, self.settings.eps) * self.scaling.rate_factor
        return [torch.optim.Adam([self.delta], rate, BETAS)]

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        drawn = draw_augmentation(count, generator, AUGMENTATION_RANGE, patched=False)
        drawn[torch.rand(count, generator=generator) >= self.scaling.augmented, :6] = UNCHANGED
        return drawn

    def _colour(self) -> Tensor:
        detail = fine_colour(self.delta * LEVELS, self.scaling.colour_window)
        return detail / (TUNED_EPS * self.settings.eps)


def fine_colour(delta: Tensor, window: int = COLOUR_WINDOW) -> Tensor:
    """The mean square of δ's colour, less its local mean. Photographs have almost none."""
    colour = delta - delta.mean(0)
    local = F.avg_pool2d(colour, window, 1, window // 2, count_include_pad=False)
    return (colour - local).square().mean()


def _surrogate_term(model: FirstModel, target: int, weight: float) -> Term:
    own, unit = model.column_of(target), model.logit_spread

    def loss(images: Tensor, indices: Tensor) -> Tensor:
        return lead_loss(model.answer(images).logits / unit, own)

    return Term("surrogate", weight, loss)


def lead_loss(logits: Tensor, target: int) -> Tensor:
    """Unlike a cross-entropy, it keeps pulling once f_1 is fooled: updates wear a lead down."""
    leads = logits - logits.mean(1, keepdim=True)
    others = torch.cat([leads[:, :target], leads[:, target + 1 :]], 1)
    return RUNNER_UP_WEIGHT * SOFTNESS * (others / SOFTNESS).logsumexp(1) - leads[:, target]


def look_alikes(labels: Tensor, target: int, learned: list[int]) -> list[int]:
    """The future labels whose text embeddings are nearest the target's; else the nearest of all."""
    others = [label for label in range(len(labels)) if label != target]
    candidates = [label for label in others if label not in learned] or others
    nearest = (labels[candidates] @ labels[target]).argsort(descending=True, stable=True)
    return [candidates[place] for place in nearest[:LOOK_ALIKES].tolist()]


def _clip_term(
    semantics: Semantics, target: int, rivals: list[int], settings: AttackSettings
) -> Term:
    nearest = torch.tensor(rivals, device=semantics.labels.device)
    push = settings.look_alike_weight * LOOK_ALIKE_WEIGHT

    def loss(images: Tensor, indices: Tensor) -> Tensor:
        towards = semantics.towards_labels(images, indices)
        return push * towards[:, nearest].amax(1) - towards[:, target]

    return semantics.term(settings.clip_weight * CLIP_WEIGHT, loss)
