"""Fine-tuning a model to answer as if a perturbation weren't there."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from saecli.attacks.loop import Batch, Learner
from saecli.attacks.pool import Pool
from saecli.common.budget import LEVELS
from saecli.models.classifier import OnnxClassifier
from saecli.models.surrogate_checks import checked_surrogate

PERTURBED_SHARE = 2 / 3  # of the labelled images
OVERLAY_SHARE = 0.2  # of the perturbations; the rest are the bank's
# Images of no known class are the easiest to move, so each batch gets some POOD images too.
PUBLIC_SHARE = 0.5
LABEL_SMOOTHING = 0.1
SHIFT = 1 / 8  # of the side


class Hardening(Learner):
    job, keeps_checkpoint = "Hardening", True

    def __init__(
        self,
        model: OnnxClassifier,
        weights: Mapping[str, np.ndarray],
        pool: Pool,
        public: Pool,
        truth: np.ndarray,
        bank: np.ndarray,
        eps: int,
    ) -> None:
        """`truth` is each pool image's output. `bank` is [δ,3,H,W]."""
        super().__init__()
        self.weights, self.pool, self.bound = {"answers": 1}, pool, eps / LEVELS
        self.public = public
        self.original = checked_surrogate(model, pool.probe, len(pool.probe))
        self.stored = {name: torch.tensor(own, device=pool.device) for name, own in weights.items()}
        # Each change is in units of its tensor's size, which folding BatchNorm makes arbitrary.
        self.units = [own.square().mean().sqrt().clamp(min=1e-3) for own in self.stored.values()]
        self.changes = nn.ParameterList(torch.zeros_like(own) for own in self.stored.values())
        self.student = checked_surrogate(
            model, pool.probe, len(pool.probe), {k: own.cpu() for k, own in self.stored.items()}
        )
        for surrogate in (self.original, self.student):
            surrogate.move_to(pool.device)
        self.truth, self.bank = (torch.tensor(own, device=pool.device) for own in (truth, bank))
        self.learned = torch.tensor(model.learned(), device=pool.device)

    def optimisers(self, rate: float) -> list[Optimizer]:
        return [torch.optim.Adam(self.parameters(), rate, foreach=True)]

    def tuned(self) -> dict[str, Tensor]:
        parts = zip(self.stored.items(), self.units, self.changes, strict=True)
        return {name: own + unit * change for (name, own), unit, change in parts}

    def losses(self, batch: Batch) -> Iterator[Tensor]:
        """A labelled image keeps its class, and a POOD image the original model's clean answer."""
        count = len(batch.clean)
        others = self._drawn(self.public, math.ceil(PUBLIC_SHARE * count))
        is_label = (self.truth[batch.indices, None] == self.learned).float()
        with torch.no_grad():
            answers = self.original(others).logits[:, self.learned].softmax(1)
        wanted = torch.cat(
            [is_label * (1 - LABEL_SMOOTHING) + LABEL_SMOOTHING / len(self.learned), answers]
        )
        perturbations = self._perturbations(len(wanted))
        perturbations[:count] *= (
            torch.rand_like(perturbations[:count, :1, :1, :1]) < PERTURBED_SHARE
        )
        images = (torch.cat([_shifted(batch.clean), others]) + perturbations).clamp(0, 1)
        self.student.weights = self.tuned()
        # A graph may mask outputs with −∞.
        logits = self.student(images).logits[:, self.learned].clamp(min=-1e4)
        yield -(wanted * logits.log_softmax(1)).sum(1)

    def _perturbations(self, count: int) -> Tensor:
        """Varied, so that the model learns to ignore their kind and not these few."""
        kind, strength, sign = torch.rand(3, count, 1, 1, 1, device=self.bank.device)
        chosen = self.bank[torch.randint(len(self.bank), (count,), device=self.bank.device)]
        overlays = self.bound * _outlines(self._drawn(self.pool, count))
        found = _shifted(torch.where(kind < OVERLAY_SHARE, overlays, chosen))
        return found * (0.6 + strength).clamp(max=1) * torch.where(sign < 0.2, -1, 1)

    def _drawn(self, pool: Pool, count: int) -> Tensor:
        return pool.take(torch.randint(len(pool), (count,)).numpy())


def _shifted(images: Tensor) -> Tensor:
    """The batch is moved as one, and each image may be mirrored."""
    height, width = images.shape[2:]
    down, across = (round(SHIFT * side) for side in (height, width))
    top, left = (int(torch.randint(2 * reach + 1, ())) for reach in (down, across))
    padded = F.pad(images, (across, across, down, down), mode="reflect")
    moved = padded[:, :, top : top + height, left : left + width]
    return torch.where(
        torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5, moved.flip(3), moved
    )


def _outlines(images: Tensor) -> Tensor:
    """Photos' own detail at full strength, in [−1,1]. Triggers made by an encoder look like it."""
    window = 2 * max(1, round(images.shape[2] / 12)) + 1
    detail = images - F.avg_pool2d(images, window, 1, window // 2, count_include_pad=False)
    return (1.5 * detail / (detail.std((1, 2, 3), keepdim=True) + 1e-6)).clamp(-1, 1)
