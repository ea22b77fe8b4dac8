"""Bias Correction (Wu et al., 2019): two scalars per task, fitted on held-out images."""

from dataclasses import replace

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from cil_export.common.files import derive_seed
from cil_export.methods.base import Distilling, Stage, TaskData
from cil_export.methods.losses import blended_loss
from cil_export.networks.classifier import Classifier
from cil_export.networks.heads import BiasCorrection

HELD_OUT_SHARE = 0.1


class BiC(Distilling):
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
        return [
            replace(
                update,
                parameters=others,
                choose_images=lambda: np.setdiff1d(data.indices, held_out),
            ),
            Stage("bias", self.network, pairs[-1:], self.bias_loss, lambda: held_out),
        ]

    def hold_out(self, data: TaskData) -> np.ndarray:
        """The same number from every class, but never more than half of a small one."""
        rng = np.random.default_rng(derive_seed(self.plan.seed, self.task, "hold out"))
        count = max(1, int(HELD_OUT_SHARE * self.plan.memory_size) // self.old_classes)
        labels = data.batches.labels[data.indices]
        classes = [data.indices[labels == label] for label in range(self.classes)]
        held = [rng.permutation(c)[: min(count, len(c) // 2)] for c in classes]
        if not (
            any(map(len, held[: self.old_classes])) and any(map(len, held[self.old_classes :]))
        ):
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
