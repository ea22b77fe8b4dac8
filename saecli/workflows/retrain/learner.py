"""Adversarial training of an ONNX model's weights."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from saecli.attacks.forms import Form
from saecli.attacks.loop import Batch, Learner
from saecli.attacks.pool import Pool
from saecli.models.adaptation import Passage
from saecli.models.classifier import OnnxClassifier
from saecli.models.objective import Defended
from saecli.models.surrogate_checks import checked_surrogate
from saecli.workflows.retrain.opponents import Opponent, shifted

OWN_STEP = 1.25  # of the budget, for an image that gets an attack of its own
# The rest is the original's own answer, which keeps its thresholds and its balance of classes.
LABEL_SHARE = 0.7
KEPT_BY_SHIFTS = 0.9  # of its accuracy, or where things are in the image decides their class


class Hardening(Learner):
    job, keeps_checkpoint = "Hardening", True
    steps_done: Tensor

    def __init__(
        self,
        model: OnnxClassifier,
        weights: Mapping[str, np.ndarray],
        passage: Passage,
        labelled: Pool,
        truth: np.ndarray,
        protected: list[int],
        unlabelled: Pool,
        form: Form,
        opponent: Opponent,
    ) -> None:
        """`truth` is each labelled image's output, and `protected` the outputs to guard."""
        super().__init__()
        device, learned, probe = labelled.device, model.learned(), labelled.probe
        self.weights, self.head, self.form = {"answers": 1}, model.head, form
        self.unlabelled, self.unlabelled_share, self.ramp_steps = unlabelled, 0.0, 1
        self.is_per_image = False
        self.stored = {
            name: torch.tensor(tensor, device=device) for name, tensor in weights.items()
        }
        # Each change is in units of its tensor's size, which folding BatchNorm makes arbitrary.
        self.units = [
            tensor.square().mean().sqrt().clamp(min=1e-3) for tensor in self.stored.values()
        ]
        self.changes = nn.ParameterList(torch.zeros_like(tensor) for tensor in self.stored.values())
        self.opponent = opponent
        self.register_buffer("steps_done", torch.zeros(()))
        on_host = {name: tensor.cpu() for name, tensor in self.stored.items()}
        surrogate = checked_surrogate(model, probe, len(probe), on_host)
        surrogate.move_to(device)
        surrogate.weights = self.stored
        self.student = Defended(surrogate, learned.tolist(), passage)

        is_label = torch.tensor(truth[:, None] == learned).float()
        answers = labelled.map(self._shares, len(probe), "Asking the original")
        if self.head.problem_type == "multi-label":  # the other labels may be right too
            wanted = answers.maximum(is_label)
        else:
            wanted = answers.lerp(is_label, LABEL_SHARE)
        self.wanted = wanted.to(device)
        self.is_protected = torch.tensor(np.isin(truth, protected), device=device)
        self.guesses = unlabelled.map(self._shares, len(probe), "Asking the original").to(device)
        some = labelled.some()
        torch.manual_seed(0)
        moved = labelled.map(lambda images: self._shares(shifted(images)), 4, "", among=some)
        before, after = ((shares * is_label[some]).sum() for shares in (answers[some], moved))
        self.shifts = bool(after >= KEPT_BY_SHIFTS * before)

    def optimisers(self, rate: float) -> list[Optimizer]:
        return [torch.optim.Adam(self.changes.parameters(), rate, foreach=True)]

    def tuned(self) -> dict[str, Tensor]:
        parts = zip(self.stored.items(), self.units, self.changes, strict=True)
        return {name: tensor + unit * change for (name, tensor), unit, change in parts}

    def losses(self, batch: Batch) -> Iterator[Tensor]:
        """A labelled image keeps its class, and an unlabelled one the original's clean answer."""
        device, count = batch.clean.device, math.ceil(self.unlabelled_share * len(batch.clean))
        picks = torch.randint(len(self.unlabelled), (count,))
        clean = torch.cat([batch.clean, self.unlabelled.take(picks.numpy())])
        clean = shifted(clean) if self.shifts else clean
        wanted = torch.cat([self.wanted[batch.indices], self.guesses[picks.to(device)]])
        values = self.opponent.draw(clean, F.pad(self.is_protected[batch.indices], (0, count)))
        poses = torch.rand(len(clean), self.form.pose_values, device=device)
        bound = self.form.bound * ((self.steps_done + 1) / self.ramp_steps).clamp(max=1)
        self.student.surrogate.weights = self.tuned()

        def loss(values: Tensor, answers: Tensor) -> Tensor:
            attacked = self.form.apply(clean, bound * values, poses)
            return self._loss(attacked.where(is_attacked, clean), answers)

        is_attacked = torch.rand(len(clean), 1, 1, 1, device=device) < self.opponent.perturbed_share
        if self.is_per_image:  # one more step for each image, as in fast adversarial training
            # Half aim at a random class, since one untargeted step only sees the nearest rival.
            aims = torch.randint(2 * wanted.shape[1], (len(clean), 1), device=device)
            aimed = wanted - (aims == torch.arange(wanted.shape[1], device=device)).float()
            (gradient,) = torch.autograd.grad(loss(values, aimed).sum(), values, retain_graph=True)
            values = (values / 2 + OWN_STEP * gradient.sign()).clamp(-1, 1)
        yield loss(values, wanted)

    def after_step(self, ends_epoch: bool) -> None:
        self.opponent.after_step()
        self.steps_done += 1

    def _logits(self, images: Tensor) -> Tensor:
        logits = self.student.answer(images).logits.clamp(min=-1e9)  # a graph may mask with −∞
        return logits - self.head.threshold_logit * (self.head.problem_type == "multi-label")

    def _shares(self, images: Tensor) -> Tensor:
        logits = self._logits(images)
        return logits.sigmoid() if self.head.problem_type == "multi-label" else logits.softmax(1)

    def _loss(self, images: Tensor, wanted: Tensor) -> Tensor:
        logits = self._logits(images)
        if self.head.problem_type == "multi-label":
            return F.binary_cross_entropy_with_logits(logits, wanted, reduction="none").sum(1)
        return -(wanted * logits.log_softmax(1)).sum(1)
