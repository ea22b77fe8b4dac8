"""Methods that hold the new network's answers close to the old one's: iCaRL, WA and BiC."""

from dataclasses import replace

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from cil_export.common.files import derive_seed
from cil_export.methods.base import Distilling, Stage, TaskData
from cil_export.networks.classifier import BiasCorrection, Classifier, align_weights

TEMPERATURE = 2
HELD_OUT_SHARE = 0.1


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


class ICaRL(Distilling):
    """Rebuffi et al., 2017, with PyCIL's softmax losses in place of the paper's sigmoids."""

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        logits = self.network(images).logits
        targets = soften(self.teacher(images).logits)
        return F.cross_entropy(logits, labels) + distillation(logits, targets)


class WA(Distilling):
    """Weight Aligning (Zhao et al., 2020)."""

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return blended_loss(self.network(images).logits, self.teacher(images).logits, labels)

    def finish_update(self) -> None:
        align_weights(self.network.head, self.old_classes)


class BiC(Distilling):
    """Bias Correction (Wu et al., 2019): two scalars per task, fitted on held-out images."""

    @property
    def correction(self) -> BiasCorrection:
        assert isinstance(self.network.correction, BiasCorrection)
        return self.network.correction

    def grow(self) -> None:
        super().grow()
        if self.task == 1:
            self.network.correction = BiasCorrection()
            self.correction.add_classes(self.old_classes)
        self.correction.add_classes(self.classes - self.old_classes)

    def update_stages(self, update: Stage, data: TaskData) -> list[Stage]:
        held_out = self.hold_out(data)
        pairs = list(self.correction.pairs)
        others = [p for p in update.parameters if not any(p is pair for pair in pairs)]
        rest = np.setdiff1d(data.indices, held_out)
        bias = Stage("bias", self.network, pairs[-1:], self.bias_loss, lambda: held_out)
        return [replace(update, parameters=others, choose_images=lambda: rest), bias]

    def hold_out(self, data: TaskData) -> np.ndarray:
        """The same number from every class, but never more than half of a small one."""
        rng = np.random.default_rng(derive_seed(self.plan.seed, self.task, "hold out"))
        count = max(1, int(HELD_OUT_SHARE * self.plan.memory_size) // self.old_classes)
        labels = data.batches.labels[data.indices]
        classes = [data.indices[labels == label] for label in range(self.classes)]
        held = [rng.permutation(c)[: min(count, len(c) // 2)] for c in classes]
        old, new = held[: self.old_classes], held[self.old_classes :]
        if not any(map(len, old)) or not any(map(len, new)):
            return data.indices[:0]  # fitted on one side alone, the pair would add a bias
        return np.concatenate(held)

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return blended_loss(self.network(images).logits, self.teacher(images).logits, labels)

    def bias_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        # The softmax inside a cross-entropy is PyCIL's.
        return F.cross_entropy(self.network(images).logits.softmax(1), labels)

    def predictor(self) -> Classifier:
        network = super().predictor()
        if isinstance(network.correction, BiasCorrection):
            network.correction.fold_into(network.head)
            network.correction = nn.Identity()
        return network
