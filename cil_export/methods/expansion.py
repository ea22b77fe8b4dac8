"""Methods that add a backbone for each task: DER, MEMO and FOSTER."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cil_export.methods.base import Method, Stage, TaskData, trainable
from cil_export.methods.distillation import distillation, soften
from cil_export.networks.backbones import Backbone
from cil_export.networks.classifier import Classifier, align_weights, linear_head

BOOSTING_BETA = 0.96
COMPRESSION_BETA = 0.97


class DER(Method):
    """Dynamically Expandable Representation (Yan et al., 2021)."""

    def grow(self) -> None:
        self.network.add_backbone()
        super().grow()
        new_classes = self.classes - self.old_classes
        self.auxiliary = linear_head(self.network.backbone_width, new_classes + 1)

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        output = self.network(images)
        auxiliary = self.auxiliary(output.features[:, -self.network.backbone_width :])
        old_or_which_new = (labels - self.old_classes + 1).clamp(min=0)
        return F.cross_entropy(output.logits, labels) + F.cross_entropy(auxiliary, old_or_which_new)

    def finish_update(self) -> None:
        align_weights(self.network.head, self.old_classes)


class MEMO(DER):
    """Zhou et al., 2023: DER with only the last stage repeated, on a trunk that trains on."""

    needs_stages = True

    def grow(self) -> None:
        if self.task == 1:
            whole = self.network.backbones[0]
            assert isinstance(whole, Backbone)
            self.network.trunk, self.network.backbones[0] = whole.split_last_stage()
        super().grow()


class FOSTER(Method):
    """Wang et al., 2022: boost with a second backbone, then compress back into one."""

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
        boosting = class_weights(counts, BOOSTING_BETA).to(data.batches.device)
        compression = class_weights(counts, COMPRESSION_BETA).to(data.batches.device)
        boosted = trainable([*self.network.parameters(), *self.auxiliary.parameters()])
        student = trainable(self.student.parameters())
        compress = partial(self.compression_loss, compression)
        return [
            replace(update, parameters=boosted, loss=partial(self.boosting_loss, boosting)),
            Stage("compress", self.student, student, compress, update.choose_images),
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
