"""FOSTER (Wang et al., 2022): boost with a second backbone, then compress back into one."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cil_export.methods.base import Method, Stage, TaskData, trainable
from cil_export.methods.losses import distillation, soften
from cil_export.networks.classifier import Classifier
from cil_export.networks.heads import linear_head

BOOSTING_BETA = 0.96
COMPRESSION_BETA = 0.97


class FOSTER(Method):
    has_student = True
    head_name = "boosted"
    student: Classifier

    def grow(self) -> None:
        previous = self.network if self.task == 1 else self.student
        self.old_head = copy.deepcopy(previous.head).requires_grad_(False)
        self.student = copy.deepcopy(previous)
        self.student.grow_head(self.classes)
        self.network = previous
        self.network.add_backbone()
        super().grow()
        self.auxiliary = linear_head(self.network.backbone_width, self.classes)

    def update_stages(self, update: Stage, data: TaskData) -> list[Stage]:
        counts = np.bincount(data.batches.labels[data.indices], minlength=self.classes)
        boosting, compression = (
            class_weights(counts, beta).to(data.batches.device)
            for beta in (BOOSTING_BETA, COMPRESSION_BETA)
        )
        return [
            replace(
                update,
                parameters=trainable([*self.network.parameters(), *self.auxiliary.parameters()]),
                loss=partial(self.boosting_loss, boosting),
            ),
            Stage(
                "compress",
                self.student,
                trainable(self.student.parameters()),
                partial(self.compression_loss, compression),
                update.choose_images,
            ),
        ]

    def boosting_loss(self, weights: Tensor, images: Tensor, labels: Tensor) -> Tensor:
        output = self.network(images)
        old_features, new_features = output.features.chunk(2, dim=1)
        return (
            F.cross_entropy(output.logits / weights, labels)
            + F.cross_entropy(self.auxiliary(new_features), labels)
            + distillation(output.logits, soften(self.old_head(old_features.detach())))
        )

    def compression_loss(self, weights: Tensor, images: Tensor, labels: Tensor) -> Tensor:
        with torch.no_grad():
            targets = F.normalize(weights * soften(self.network(images).logits), p=1)
        return distillation(self.student(images).logits, targets)

    def predictor(self) -> Classifier:
        use_student = self.plan.head == "student" and self.task > 0
        return self.student.frozen_copy() if use_student else super().predictor()


def class_weights(counts: np.ndarray, beta: float) -> Tensor:
    """The inverse of each class's effective number of images, scaled to mean 1."""
    weights = (1 - beta) / (1 - beta**counts)
    return torch.tensor(weights / weights.mean(), dtype=torch.float32)
