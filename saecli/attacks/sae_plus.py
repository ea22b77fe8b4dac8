"""Our own attack, under SAE's threat model. docs/attacks.md gives the reasons for each part.

Logits are measured in units of their spread over the POOD images, so that the weights hold for
a model of any scale.
"""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message
from cil_export.common.images import Size, is_photo
from saecli.attacks.augmentation import draw_augmentation
from saecli.attacks.catalogue import SaePlusOptions
from saecli.attacks.first_model import FirstModel
from saecli.attacks.forms import STRIDE, Added, Form, form_of, has_room_for_crops
from saecli.attacks.objective import Objective
from saecli.attacks.passes import Network, Waiting
from saecli.attacks.pool import Pool
from saecli.attacks.semantics import Semantics, out_of_distribution
from saecli.attacks.settings import AttackSettings
from saecli.attacks.universal import TUNED_EPS, Term, Universal
from saecli.common.budget import LEVELS
from saecli.models.contest import RUNNER_UP_WEIGHT, Contest
from saecli.models.operators.windows import average_pool
from saecli.perturbations.crops import MILD_CROPS, PHOTO_CROPS, crop, draw_aligned_crops, draw_crops

BETAS = (0.9, 0.99)
AUGMENTATION_RANGE = 0.1
SOFTNESS = 0.67  # of the maximum that finds the runner-up
COLOUR_WEIGHT = 9
COLOUR_WINDOW = 5
CLIP_WEIGHT = 5
LOOK_ALIKES = 3
LOOK_ALIKE_WEIGHT = 0.5
VIEW_SHARE, TILED_VIEW_SHARE = 0.7, 0.5  # of a photo's side
CLOSE_UP = 2 * STRIDE, 2 * STRIDE
TRIAL_STEPS = 200
LASTING_LEAD = 2  # on whole photos, after the trial


class SaePlus(Universal):
    """On photos it learns from crops of many scales, so δ takes the target's shape.

    Without augmentation δ is a tile, one stride wide, so every cell of f_1 sees the same pattern.
    Unless it was told which to use, it turns to that tile when the augmented δ stays weak.
    """

    penalties = ("colour",)

    def __init__(
        self,
        settings: AttackSettings,
        objective: Objective,
        pool: Pool,
        model: FirstModel,
        semantics: Semantics | None,
        listener: Listener,
        options: SaePlusOptions,
    ) -> None:
        if options.close_up and settings.augment:
            raise InputError("The option close_up is for a tile, so give --no-augment with it.")
        form, on_photos = form_of(settings.constraint, pool.size), is_photo(pool.size)
        form = form if settings.augment else _tiled(form)
        terms = [Term("surrogate", settings.surrogate_weight, self._lead_loss)]
        # Fine colour is what a thumbnail's δ loses first in an update.
        if isinstance(form, Added) and not on_photos:
            terms.append(Term("colour", settings.colour_weight * COLOUR_WEIGHT, self._colour))
        if semantics:
            target = objective.outputs[0]
            rivals = look_alikes(semantics.labels, target, model.learned)
            terms.insert(0, _clip_term(semantics, target, rivals, settings))
        super().__init__(terms, pool.size, settings, out_of_distribution(pool, semantics), form)
        self.model, self.objective, self.listener = model, objective, listener
        self.unit = model.logit_spread
        self.on_photos, self.is_close_up, self.steps_taken = on_photos, options.close_up, 0
        has_room = has_room_for_crops(form)
        # An encoder and an upload path both need the whole image.
        self.may_crop = has_room and not (semantics or model.pipeline.simulated_size)
        self._arrange(settings.augment)
        is_long = (settings.steps or 0) >= 2 * TRIAL_STEPS
        is_free = "augment" not in settings.model_fields_set and objective.goal.has_target
        self.has_trial = bool(has_room and is_long and is_free and settings.surrogate_weight)
        self.variant = (self.form.shape, self.view_size)

    def _arrange(self, is_augmented: bool) -> None:
        self.is_augmented, self.facts = is_augmented, {"augment": is_augmented}
        self.view_size, self.objective_of_view = self.form.size, self.objective
        if not is_augmented:
            self.form = _tiled(self.form)
        wanted = _in_whole_strides(self.form.size, VIEW_SHARE if is_augmented else TILED_VIEW_SHARE)
        if self.is_close_up and not is_augmented:
            wanted = CLOSE_UP
        cropped = self.may_crop and self.model.at(wanted)
        if cropped:
            self.view_size = wanted
            self.objective_of_view = replace(self.objective, model=cropped)
        self.augments = is_augmented or self.view_size != self.form.size
        self.is_soft = self.on_photos and (is_augmented or self.is_close_up)
        if not self.settings.uses_clip:  # an encoder needs all the memory for itself
            self.network = Network(self.objective_of_view.model.surrogate, self.is_soft)

    def after_step(self, ends_epoch: bool) -> None:
        super().after_step(ends_epoch)
        self.steps_taken += 1
        if self.has_trial and self.steps_taken == TRIAL_STEPS and self._lead() < LASTING_LEAD:
            self.listener(Message("Augmented, δ stays too weak to last, so SAE+ goes on without."))
            self._arrange(False)

    def _lead(self) -> float:
        def loss(clean: Tensor) -> Tensor:
            images = self.form.apply(clean, self.delta, poses=torch.empty(0))
            return lead_loss(self.objective(images), self.unit)

        pool = self.model.pool
        return -pool.map(loss, self.model.surrogate.batch, "", among=pool.some()).mean().item()

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.steps_taken, self.is_augmented])

    def set_extra_state(self, state: Tensor) -> None:
        self.steps_taken, is_augmented = state.tolist()
        self._arrange(bool(is_augmented))

    def optimisers(self, rate: float) -> list[Optimizer]:
        return [torch.optim.Adam([self.delta], self.rate_for_budget(rate), BETAS)]

    def draw_views(self, count: int, generator: torch.Generator) -> Tensor:
        if not self.on_photos:
            return draw_augmentation(count, generator, AUGMENTATION_RANGE, patched=False)
        if self.is_augmented:
            # A sticker moves anyway, and must stay in view.
            ranges = PHOTO_CROPS if isinstance(self.form, Added) else MILD_CROPS
            return draw_crops(count, generator, **ranges)
        return draw_aligned_crops(count, generator, self.form.size, self.view_size, STRIDE)

    def view(self, images: Tensor, drawn: Tensor) -> Tensor:
        return (
            crop(images, drawn, self.view_size) if self.on_photos else super().view(images, drawn)
        )

    def _lead_loss(self, images: Tensor, indices: Tensor) -> Waiting:
        loss = partial(lead_loss, unit=self.unit)
        return self.objective_of_view.loss(loss, images, indices, self.is_soft)

    def _colour(self, images: Tensor, indices: Tensor) -> Tensor:
        penalty = fine_colour(self.delta * LEVELS) / (TUNED_EPS * self.settings.eps)
        return penalty.expand(len(images))


def _tiled(form: Form) -> Form:
    if isinstance(form, Added) and has_room_for_crops(form):
        return replace(form, tile=(STRIDE, STRIDE))
    return form


def _in_whole_strides(size: Size, share: float) -> Size:
    height, width = (STRIDE * math.ceil(share * side / STRIDE) for side in size)
    return height, width


def fine_colour(delta: Tensor) -> Tensor:
    """The mean square of δ's colour, less its local mean. Photographs have almost none."""
    colour = delta - delta.mean(0)
    kernel, pads = [COLOUR_WINDOW] * 2, [COLOUR_WINDOW // 2] * 4
    return (colour - average_pool(colour[None], kernel_shape=kernel, pads=pads)[0]).square().mean()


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
