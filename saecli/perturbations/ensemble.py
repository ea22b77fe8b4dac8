"""Running a stored iterative attack. The default one follows AutoAttack (Croce and Hein, 2020).

An image is broken if any attack breaks it, and each attack tries only the images that are left.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cil_export.common.devices import without_tf32
from cil_export.common.images import is_photo
from cil_export.common.pixels import to_images, to_pixels
from saecli.common.budget import LEVELS
from saecli.models.contest import CLEAR_MARGIN, TO_A_TIE, Contest
from saecli.models.soft_gradients import SoftGradients
from saecli.perturbations.apgd import Loss, apgd, mifgsm
from saecli.perturbations.base import add_levels
from saecli.perturbations.crops import MILD_CROPS, PHOTO_CROPS, crop, draw_crops
from saecli.perturbations.provenance import Breaker
from saecli.perturbations.square import plain_patterns, square
from saecli.perturbations.victim import Victim

LIKELIEST_RIVALS = 9
MOVABLE_RIVALS = 3  # of the others, those that an attack can bring closest
QUERIES_PER_STEP = 50  # Square gets this many for each of APGD's steps
SAFE_MARGIN = 0.25  # in logits. The real file may differ a little from its surrogate
PATIENCE = 0.1
STEPS_TO_THE_BOUND = 8  # of DI-FGSM
_LOSSES = {"cross-entropy": Contest.log_odds, "margin": Contest.margin, **TO_A_TIE}


def may_still_fall(margin: Any, clean_margin: Any, share_done: float) -> Any:
    """Progress slows as a run goes on, so an image that is still far from fooled is given up.

    After a tenth of the run, the margin must be half gone; at half-time, five sixths gone.
    """
    return share_done * margin <= PATIENCE * (clean_margin - margin)


class Ensemble:
    """For one group of uint8 images. `truth` is −1 where the model's own answer stands in."""

    def __init__(
        self,
        victim: Victim,
        eps: int,
        clean: np.ndarray,
        truth: np.ndarray,
        on_work: Callable[[], None],
    ) -> None:
        self.victim, self.plan, self.eps, self.clean = victim, victim.plan, eps, clean
        self.on_work, self.channels = on_work, victim.pipeline.model.signature.channels
        torch.manual_seed(self.plan.seed)
        self.truth = torch.tensor(truth).where(torch.tensor(truth >= 0), victim.own_answers(clean))
        self.clean_margins = victim.real_contest(clean, self.truth).margins()
        self.rivals = self.clean_margins.argsort(dim=1, stable=True)  # in the order of attack
        self.is_flat = torch.zeros_like(self.rivals, dtype=torch.bool)
        self.is_surveyed = np.zeros(len(clean), bool)
        # Under a random defense, a narrow lead may be chance.
        self.broken_below = -SAFE_MARGIN if victim.draws > 1 else 0

    def run(self) -> tuple[np.ndarray, np.ndarray]:
        """The attacked images, and the `Breaker` of each."""
        best, margins = self.clean.copy(), self.clean_margins.amin(1).numpy().copy()
        breakers = np.where(margins < self.broken_below, Breaker.CLEAN, Breaker.NONE)
        # For a later release, an image is worth attacking even if this one is fooled already.
        is_left = (breakers == Breaker.NONE) | (not self.plan.stops_when_fooled)
        for breaker, attack in self._attacks():
            places = np.flatnonzero(is_left)
            if not len(places):
                break
            with without_tf32():
                found = attack(places)
            new_margins = self._real_margins(found, places)
            is_kept = (new_margins <= margins[places]) | (self.plan.optimiser != "ensemble")
            best[places[is_kept]], margins[places[is_kept]] = found[is_kept], new_margins[is_kept]
            breakers[(breakers == Breaker.NONE) & (margins < self.broken_below)] = breaker
            is_left = breakers == Breaker.NONE
        places = np.flatnonzero(is_left)
        if len(places) and self.victim.differentiable:
            with without_tf32():
                breakers[places[self._are_silent(places, best[places])]] = Breaker.SILENT
        return best, breakers

    def _are_silent(self, places: np.ndarray, attacked: np.ndarray) -> np.ndarray:
        """A score had no gradient before the attacks or after, or only the surrogate is fooled."""
        self._survey(places)
        is_flat, truth, victim = self.is_flat[places], self.truth[places], self.victim
        if is_flat.any():
            is_flat &= victim.survey(attacked, truth, 0).is_flat
        with torch.no_grad():
            parts = self._on_device(attacked), truth.to(victim.device)
            batches = zip(*(part.split(victim.batch) for part in parts), strict=True)
            margins = torch.cat([victim.contest(*batch).margin() for batch in batches]).cpu()
        is_misled = (margins < -CLEAR_MARGIN) & (victim.draws == 1)
        return (is_flat.any(1) | is_misled).numpy()

    def _survey(self, places: np.ndarray) -> None:
        """It takes a gradient for each rival, so it waits until few images are left."""
        places = places[~self.is_surveyed[places]]
        if not len(places):
            return
        found = self.victim.survey(self.clean[places], self.truth[places], self.eps / LEVELS)
        others = self.rivals[places, LIKELIEST_RIVALS:]
        by_reach = found.reach.gather(1, others).argsort(dim=1, stable=True)
        self.rivals[places, LIKELIEST_RIVALS:] = others.gather(1, by_reach)
        self.is_flat[places], self.is_surveyed[places] = found.is_flat, True

    def _attacks(self) -> Iterator[tuple[Breaker, Callable[[np.ndarray], np.ndarray]]]:
        if self.victim.differentiable:
            single = {"mifgsm": self._mifgsm, "difgsm": self._difgsm}
            yield Breaker.GRADIENT, single.get(self.plan.optimiser, self._apgd)
        if self.plan.optimiser != "ensemble":
            return
        if self.victim.differentiable:
            for rank in range(min(LIKELIEST_RIVALS + MOVABLE_RIVALS, self.rivals.shape[1])):
                yield Breaker.GRADIENT, partial(self._targeted_apgd, rank)
        yield Breaker.PATTERN, self._from_a_pattern
        yield Breaker.SQUARE, self._square

    def _real_margins(self, pixels: np.ndarray, places: np.ndarray) -> np.ndarray:
        return self.victim.real_contest(pixels, self.truth[places]).margin().numpy()

    def _on_device(self, pixels: np.ndarray) -> Tensor:
        return to_images(torch.tensor(pixels).to(self.victim.device))

    def _loss(
        self, places: np.ndarray, kind: Callable[[Contest], Tensor], rivals: Tensor | None = None
    ) -> Loss:
        """Given `rivals`, it is each image's margin against that one answer."""
        truth = self.truth[places].to(self.victim.device)

        def loss(images: Tensor, among: Tensor) -> tuple[Tensor, Tensor]:
            contest = self.victim.contest(images, truth[among])
            margin = contest.margin()
            if rivals is not None:
                return contest.margins().gather(1, rivals[among, None])[:, 0], margin
            return kind(contest), margin

        return loss

    def _mifgsm(self, places: np.ndarray) -> np.ndarray:
        loss, clean = (
            self._loss(places, _LOSSES[self.plan.loss]),
            self._on_device(self.clean[places]),
        )
        bound, steps = self.eps / LEVELS, self.plan.steps
        return to_pixels(mifgsm(loss, clean, bound, steps, self.victim.batch, bound / steps))

    def _difgsm(self, places: np.ndarray) -> np.ndarray:
        """MI-FGSM on diverse inputs (Xie et al., 2019), with SAE+'s crops and soft gradients."""
        victim, steps, size = self.victim, self.plan.steps, self.victim.pipeline.size
        ranges = PHOTO_CROPS if is_photo(size) else MILD_CROPS
        generator = torch.Generator().manual_seed(self.plan.seed)
        drawn = draw_crops(steps, generator, **ranges).to(victim.device)

        def view(images: Tensor, step: int) -> Tensor:
            self.on_work()
            return crop(images, drawn[step].expand(len(images), -1), size)

        loss = self._loss(places, Contest.logit_loss)
        clean, bound = self._on_device(self.clean[places]), self.eps / LEVELS
        step_size = bound / min(steps, STEPS_TO_THE_BOUND)
        with SoftGradients():
            return to_pixels(mifgsm(loss, clean, bound, steps, victim.batch, step_size, view))

    def _apgd(self, places: np.ndarray) -> np.ndarray:
        return self._descend(
            places, self._loss(places, _LOSSES[self.plan.loss]), self._random(places, 0)
        )

    def _targeted_apgd(self, rank: int, places: np.ndarray) -> np.ndarray:
        if rank >= LIKELIEST_RIVALS:
            self._survey(places)
        rivals, device = self.rivals[places, rank], self.victim.device
        loss = self._loss(places, Contest.margin, rivals.to(device))
        margins = self.clean_margins[places, rivals].to(device)
        return self._descend(places, loss, self._random(places, 1 + rank), margins)

    def _from_a_pattern(self, places: np.ndarray) -> np.ndarray:
        clean = self.clean[places]
        patterns = self.eps * np.array(plain_patterns(self.victim.pipeline.size, self.plan.seed))
        margins = [self._real_margins(add_levels(clean, levels), places) for levels in patterns]
        start = add_levels(clean, patterns[np.argmin(margins, 0)])
        if not self.victim.differentiable:
            return start
        clean_margins = self.clean_margins[places].amin(1).to(self.victim.device)
        return self._descend(places, self._loss(places, Contest.margin), start, clean_margins)

    def _random(self, places: np.ndarray, run: int) -> np.ndarray:
        """One draw serves all images, so that an image's result doesn't depend on its group."""
        random = np.random.default_rng([self.plan.seed, run])
        shape = *self.victim.pipeline.size, self.channels
        levels = random.integers(-self.eps, self.eps + 1, shape, dtype=np.int16)
        return add_levels(self.clean[places], levels)

    def _descend(
        self, places: np.ndarray, loss: Loss, start: np.ndarray, clean_loss: Tensor | None = None
    ) -> np.ndarray:
        """`clean_loss` is given where the loss is a margin, so that hopeless images show."""
        steps = self.plan.steps
        enough = -SAFE_MARGIN if self.plan.stops_when_fooled else -torch.inf

        def unfinished(step: int, margins: Tensor, losses: Tensor) -> Tensor:
            self.on_work()
            if clean_loss is None:
                return margins > enough
            return (margins > enough) & may_still_fall(losses, clean_loss, step / steps)

        images = self._on_device(self.clean[places]), self._on_device(start)
        bound, batch = self.eps / LEVELS, self.victim.batch
        return to_pixels(apgd(loss, *images, bound, steps, batch, unfinished))

    def _square(self, places: np.ndarray) -> np.ndarray:
        queries = max(1, QUERIES_PER_STEP * self.plan.steps // self.victim.draws)
        clean_margins = self.clean_margins[places].amin(1).numpy()

        def unfinished(query: int, margins: np.ndarray) -> np.ndarray:
            self.on_work()
            is_early = query < PATIENCE * queries  # its first squares are too large to gain much
            has_hope = is_early | may_still_fall(margins, clean_margins, query / queries)
            return (margins >= self.broken_below) & has_hope

        def margins_of(pixels: np.ndarray, among: np.ndarray) -> np.ndarray:
            return self._real_margins(pixels, places[among])

        clean, seed = self.clean[places], self.plan.seed
        return square(margins_of, clean, self.eps, queries, self.channels, seed, unfinished)
