"""Our own attack, under SAE's threat model. docs/attacks.md gives the reasons for each part.

Logits are measured in units of their spread over the POOD images, so that the weights hold for
a model of any scale.
"""

import math
from contextlib import nullcontext
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from cil_export.common.images import THUMBNAIL_SIDE, Size
from saecli.attacks.augmentation import crop, draw_aligned_crops, draw_augmentation
from saecli.attacks.first_model import FirstModel
from saecli.attacks.forms import STRIDE, Added, form_of, tiles_for
from saecli.attacks.objective import Objective
from saecli.attacks.pool import Pool
from saecli.attacks.semantics import Semantics, out_of_distribution
from saecli.attacks.settings import AttackSettings
from saecli.attacks.soft_gradients import SoftGradients
from saecli.attacks.universal import TUNED_EPS, Term, Universal
from saecli.common.budget import LEVELS
from saecli.models.contest import Contest

BETAS = (0.9, 0.99)
AUGMENTATION_RANGE = 0.1
SOFTNESS = 0.67  # of the maximum that finds the runner-up
RUNNER_UP_WEIGHT = 0.2
COLOUR_WEIGHT = 9
COLOUR_WINDOW = 5
CLIP_WEIGHT = 5
LOOK_ALIKES = 3
LOOK_ALIKE_WEIGHT = 0.5


class SaePlus(Universal):
    """On photos it learns a repeating tile on crops, which costs less and carries further.

    Without augmentation the tile is one stride wide, so every cell of f_1 sees the same pattern.
    """

    penalties = ("colour",)

    def __init__(
        self,
        settings: AttackSettings,
        objective: Objective,
        pool: Pool,
        model: FirstModel,
        semantics: Semantics | None,
    ) -> None:
        form, view_size = form_of(settings.constraint, pool.size), pool.size
        is_photo = max(pool.size) > THUMBNAIL_SIDE
        if isinstance(form, Added) and (tiles := tiles_for(form)):
            form = replace(form, tile=tiles.half if settings.augment else tiles.stride)
            wanted = tiles.half if settings.augment else _in_whole_strides(tiles.half)
            # An encoder and an upload path both need the whole image.
            if not (semantics or model.pipeline.simulated_size) and (cropped := model.at(wanted)):
                objective, view_size = replace(objective, model=cropped), wanted
        is_soft, unit = is_photo and settings.augment, model.logit_spread

        def loss(images: Tensor, indices: Tensor) -> Tensor:
            with SoftGradients() if is_soft else nullcontext():
                return lead_loss(objective(images, indices), unit)

        # Fine colour is what a thumbnail's δ loses first in an update.
        has_penalty = isinstance(form, Added) and not is_photo
        colour_weight = settings.colour_weight * COLOUR_WEIGHT * has_penalty
        terms = [
            Term("surrogate", settings.surrogate_weight, loss),
            Term("colour", colour_weight, lambda images, _: self._colour().expand(len(images))),
        ]
        if semantics:
            rivals = look_alikes(semantics.labels, target := objective.outputs[0], model.learned)
            terms.insert(0, _clip_term(semantics, target, rivals, settings))
        super().__init__(terms, pool.size, settings, out_of_distribution(pool, semantics), form)
        self.crop_size = view_size if is_photo else None
        self.augments = settings.augment or view_size != pool.size
        self.variant = (form.shape, view_size) if is_photo else None

    def optimisers(self, rate: float) -> list[Optimizer]:
        return [torch.optim.Adam([self.delta], self.rate_for_budget(rate), BETAS)]

    def draw_views(self, count: int, generator: torch.Generator) -> Tensor:
        if self.crop_size and not self.settings.augment:
            return draw_aligned_crops(count, generator, self.form.size, self.crop_size, STRIDE)
        if self.crop_size:
            return torch.rand(count, 3, generator=generator)
        return draw_augmentation(count, generator, AUGMENTATION_RANGE, patched=False)

    def view(self, images: Tensor, drawn: Tensor) -> Tensor:
        return (
            crop(images, drawn, self.crop_size) if self.crop_size else super().view(images, drawn)
        )

    def _colour(self) -> Tensor:
        return fine_colour(self.delta * LEVELS) / (TUNED_EPS * self.settings.eps)


def _in_whole_strides(size: Size) -> Size:
    height, width = (STRIDE * math.ceil(side / STRIDE) for side in size)
    return height, width


def fine_colour(delta: Tensor) -> Tensor:
    """The mean square of δ's colour, less its local mean. Photographs have almost none."""
    colour = delta - delta.mean(0)
    local = F.avg_pool2d(colour, COLOUR_WINDOW, 1, COLOUR_WINDOW // 2, count_include_pad=False)
    return (colour - local).square().mean()


def lead_loss(contest: Contest, unit: float) -> Tensor:
    """Unlike a cross-entropy, it keeps pulling once f_1 is fooled: updates wear a lead down."""
    mean = torch.cat([contest.own, contest.rivals], 1).mean(1, keepdim=True)
    lead, runner_up = (
        SOFTNESS * ((logits - mean) / unit / SOFTNESS).logsumexp(1)
        for logits in (contest.own, contest.rivals)
    )
    return contest.pull * (RUNNER_UP_WEIGHT * runner_up - lead)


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
