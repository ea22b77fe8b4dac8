"""What each image teaches a model: its label, and the original's answer for it when clean."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from cil_export.common.events import Listener
from cil_export.common.images import TINY_SIDE
from saecli.attacks.learner import Batch, Learner
from saecli.attacks.pool import Pool
from saecli.data.dataset import spread
from saecli.models.contest import MASKED
from saecli.workflows.trainer.opponents import Opponent
from saecli.workflows.trainer.student import Student
from saecli.workflows.trainer.views import cropped, shifted

LABEL_SHARE = 0.7  # the rest is the original's own answer, which keeps its thresholds
UNLABELLED_SHARE = 0.25  # of a batch
PROTECTED_SHARE = 0.25  # of an epoch, added to it
OTHER_OUTPUTS_WEIGHT = 10  # of an error as large as an output's own spread over the images
KEPT_BY_VIEWS = 0.9  # of its accuracy, or where things are in the image decides their class


class Retraining(Learner):
    job, keeps_checkpoint = "Training", True
    warm_up = 0.1  # Adam's first steps move every weight at once, which undoes pretraining

    def __init__(
        self,
        student: Student,
        opponent: Opponent | None,
        labelled: Pool,
        unlabelled: Pool,
        truth: np.ndarray,
        is_protected: np.ndarray,
        old_classes: int,
        listener: Listener,
    ) -> None:
        """`truth` is each labelled image's place among the learned classes, the old ones first."""
        super().__init__()
        self.student, self.opponent, self.unlabelled = student, opponent, unlabelled
        self.weights, self.old_classes = {"answers": 1}, old_classes
        self.is_multi_label = student.model.head.problem_type == "multi-label"
        device, probe = labelled.device, labelled.take(labelled.some()[::8])
        favoured = np.flatnonzero(is_protected)
        extra = round(PROTECTED_SHARE * len(truth)) if len(favoured) else 0
        self.keep = np.concatenate([np.arange(len(truth)), np.resize(favoured, extra)])
        sizes = np.bincount(truth, minlength=old_classes).clip(min=1)
        self.log_prior = torch.tensor(sizes / len(truth)).float().log().to(device)
        self.truth = torch.tensor(truth, device=device)
        self.is_protected = torch.tensor(is_protected, device=device)
        self.answers, self.guesses = (
            pool.map(self._ask, len(labelled.probe), "Asking the original", listener).to(device)
            for pool in (labelled, unlabelled)
        )
        # Enlarging a part of a tiny image would only blur it.
        views = [cropped, shifted] if min(labelled.size) > TINY_SIDE else [shifted]
        self.view = next((own for own in views if self._bears(own, labelled)), None)
        self.variances = [
            layer.nan_to_num(0, 0, 0).var(0, correction=0).mean().clamp(min=1e-12)
            for layer in student.original(probe).layers
        ]

    def optimisers(self, rate: float) -> list[Optimizer]:
        return [torch.optim.Adam(self.student.parameters(), rate)]

    def losses(self, batch: Batch) -> Iterator[Tensor]:
        device = batch.clean.device
        count = round(len(batch.clean) * UNLABELLED_SHARE / (1 - UNLABELLED_SHARE))
        picks = torch.randint(len(self.unlabelled), (count,))
        clean = torch.cat([batch.clean, self.unlabelled.take(picks.numpy())])
        clean = self.view(clean) if self.view else clean
        classes = torch.arange(len(self.log_prior), device=device)
        labels = F.pad((self.truth[batch.indices, None] == classes).float(), (0, 0, 0, count))
        answers = torch.cat([self.answers[batch.indices], self.guesses[picks.to(device)]])
        # Half of the attacks on one image aim at a class, or they would only see its nearest rival.
        aims = torch.randint(2 * len(classes), (len(clean), 1), device=device) == classes

        def attackers_gain(images: Tensor) -> Tensor:
            logits = self.student(images).logits
            aimed = logits.log_softmax(1).where(aims, 0).sum(1)
            return self._loss(logits, labels, answers) + aimed

        images, is_clean = clean, torch.ones(len(clean), dtype=torch.bool, device=device)
        if self.opponent:
            is_protected = F.pad(self.is_protected[batch.indices], (0, count))
            images, is_clean = self.opponent.attack(clean, is_protected, attackers_gain)
        answer = self.student(images)
        loss = self._loss(answer.logits, labels, answers)
        if answer.layers:
            loss = loss + OTHER_OUTPUTS_WEIGHT * self._drift(answer.layers, clean) * is_clean
        yield loss

    def after_step(self, ends_epoch: bool) -> None:
        if self.opponent:
            self.opponent.after_step()

    def _loss(self, logits: Tensor, labels: Tensor, answers: Tensor) -> Tensor:
        """An unlabelled image has no label on. The original only speaks for the old classes."""
        logits = self._from_threshold(logits)
        if self.is_multi_label:  # the other labels may be right too
            wanted = labels.maximum(F.pad(answers, (0, labels.shape[1] - self.old_classes)))
            return F.binary_cross_entropy_with_logits(logits, wanted, reduction="none").sum(1)
        # With the prior, a class of few images scores as high as any other.
        learning = F.cross_entropy(logits + self.log_prior, labels, reduction="none")
        keeping = F.cross_entropy(logits[:, : self.old_classes], answers, reduction="none")
        return keeping.lerp(learning, LABEL_SHARE * labels.sum(1))

    def _drift(self, layers: tuple[Tensor, ...], clean: Tensor) -> Tensor:
        """How far each image's other outputs are from the original's."""
        originals = self.student.original(clean).layers
        errors = [
            (layer - original).nan_to_num(0, 0, 0).square().flatten(1).mean(1) / variance
            for layer, original, variance in zip(layers, originals, self.variances, strict=True)
        ]
        return torch.stack(errors).sum(0)

    def _from_threshold(self, logits: Tensor) -> Tensor:
        logits = logits.clamp(min=MASKED)  # a graph may mask with −∞
        return logits - self.student.model.head.threshold_logit if self.is_multi_label else logits

    def _ask(self, images: Tensor) -> Tensor:
        logits = self._from_threshold(self.student.original(images).logits[:, : self.old_classes])
        return logits.sigmoid() if self.is_multi_label else logits.softmax(1)

    def _bears(self, view: Callable[[Tensor], Tensor], labelled: Pool) -> bool:
        truth = self.truth.cpu()
        among = spread(np.flatnonzero(truth < self.old_classes), len(labelled.some()))
        moved = labelled.map(lambda images: self._ask(view(images)), 4, "", among=among)
        before = self.answers.cpu()[among, truth[among]].sum()
        return bool(moved.gather(1, truth[among, None]).sum() >= KEPT_BY_VIEWS * before)
