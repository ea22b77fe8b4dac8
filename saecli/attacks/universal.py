"""One δ or sticker for all images, learned under any weighted terms."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cil_export.common.files import derive_seed
from cil_export.common.images import Size
from saecli.attacks.augmentation import augment, draw_augmentation
from saecli.attacks.forms import Form, form_of
from saecli.attacks.learner import Batch, Learner, Sampling
from saecli.attacks.passes import Loss, computed
from saecli.attacks.settings import AttackSettings
from saecli.common.budget import LEVELS

WEIGHT_DECAY = 1e-5
INITIAL_STD = 0.005
TUNED_EPS = 32  # the budget that the recipes' rates are for


@dataclass(frozen=True)
class Term:
    """One part of an attack's loss."""

    name: str
    weight: float
    loss: Callable[[Tensor, Tensor], Loss]  # (perturbed images, their pool indices) → one each
    sampling: Sampling = Sampling()  # noqa: RUF009 (immutable)


class Universal(Learner):
    """`keep` is a mask of the pool's images to train on."""

    def __init__(
        self,
        terms: list[Term],
        size: Size,
        settings: AttackSettings,
        keep: np.ndarray | None = None,
        form: Form | None = None,
    ) -> None:
        super().__init__()
        self.terms, self.settings, self.keep = [t for t in terms if t.weight], settings, keep
        self.weights = {term.name: term.weight for term in self.terms}
        self.sampling = max((term.sampling for term in self.terms), key=_narrowness)
        self.form = form or form_of(settings.constraint, size)
        self.bound, self.augments = self.form.bound, settings.augment
        generator = torch.Generator().manual_seed(derive_seed(settings.seed, "start"))
        start = INITIAL_STD * torch.randn(self.form.shape, generator=generator)
        self.delta = nn.Parameter(start.clamp(-self.bound, self.bound))

    def optimisers(self, rate: float) -> list[Optimizer]:
        return [torch.optim.Adam([self.delta], rate, weight_decay=WEIGHT_DECAY)]

    def rate_for_budget(self, rate: float) -> float:
        return rate * self.bound * LEVELS / TUNED_EPS

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        views = self.draw_views(count, generator) if self.augments else torch.empty(count, 0)
        return torch.cat([views, torch.rand(count, self.form.pose_values, generator=generator)], 1)

    def draw_views(self, count: int, generator: torch.Generator) -> Tensor:
        return draw_augmentation(count, generator)

    def view(self, images: Tensor, drawn: Tensor) -> Tensor:
        return augment(images, drawn)

    def values(self) -> Tensor:
        """If the form has shrunk on the way, only a corner of `delta` is still in use."""
        _, height, width = self.form.shape
        return self.delta[:, :height, :width]

    def perturb(self, batch: Batch) -> Tensor:
        views, poses = batch.drawn.tensor_split([batch.drawn.shape[1] - self.form.pose_values], 1)
        images = self.form.apply(batch.clean, self.values(), poses)
        return self.view(images, views) if self.augments else images

    def losses(self, batch: Batch) -> Iterator[Loss]:
        images = self.perturb(batch)
        return (self._loss(term, images, batch) for term in self.terms)

    def _loss(self, term: Term, images: Tensor, batch: Batch) -> Loss:
        if (stride := term.sampling.stride) == 1:
            return term.loss(images, batch.indices)
        # By their place in the whole batch, so that the micro-batch doesn't choose them.
        share = slice(-batch.start % stride, None, stride)
        whole = self.settings.batch_size or stride
        if not len(images[share]):
            return images[share].flatten()
        (loss,) = computed([term.loss(images[share], batch.indices[share])])
        return loss * whole / len(range(0, whole, stride))

    def after_step(self, ends_epoch: bool) -> None:
        self.delta.clamp_(-self.bound, self.bound)

    def product(self) -> Tensor:
        return self.values().detach()


def _narrowness(sampling: Sampling) -> tuple[int, bool]:
    return sampling.stride, sampling.among is not None
