"""Methods whose logits are cosines: PODNet and SimpleCIL."""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cil_export.memory import update_memory
from cil_export.methods.base import Distilling, Method, Stage, TaskData
from cil_export.networks.backbones import Backbone
from cil_export.networks.classifier import PROXIES, ProxyHead
from cil_export.plan import TIMM, Plan

SPATIAL_WEIGHT = 5


class _Cosine(Method):
    proxies = PROXIES  # for each class

    def first_head(self, backbone: Backbone) -> nn.Module:
        head = ProxyHead(backbone.width, self.proxies)
        head.add_classes(self.classes)
        return head

    def grow(self) -> None:
        assert isinstance(self.network.head, ProxyHead)
        self.network.head.add_classes(self.classes - self.old_classes)


class PODNet(_Cosine, Distilling):
    """Douillard et al., 2020: cosine proxies and pooled-output distillation."""

    cosine = needs_stages = True
    head_name = "cosine proxies"

    def update_stages(self, update: Stage, data: TaskData) -> list[Stage]:
        def balanced() -> np.ndarray:
            new = range(self.old_classes, self.classes)
            per_class = self.plan.memory_size // self.old_classes
            return update_memory(data.memory, self.network, data.batches, new, per_class)

        return [update, replace(update, name="balance", choose_images=balanced)]

    def first_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return nca(self.network(images).logits, labels)

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        new, old = self.network(images), self.teacher(images)
        flat = 1 - F.cosine_similarity(new.features, old.features).mean()
        kept = SPATIAL_WEIGHT * spatial_distance(new.maps, old.maps) + flat
        weight = math.sqrt(self.classes / (self.classes - self.old_classes))
        return nca(new.logits, labels) + weight * kept


def nca(logits: Tensor, labels: Tensor) -> Tensor:
    """PyCIL's: the margin cancels, and the true class counts as 1 in the denominator."""
    shifted = logits - logits.amax(1, keepdim=True)
    true_class = labels[:, None]
    others = shifted.scatter(1, true_class, 0.0)
    return (others.logsumexp(1, keepdim=True) - shifted.gather(1, true_class)).mean()


def spatial_distance(maps: list[Tensor], teacher_maps: list[Tensor]) -> Tensor:
    distances = [
        (_profiles(new) - _profiles(old)).norm(dim=1).mean()
        for new, old in zip(maps, teacher_maps, strict=True)
    ]
    return torch.stack(distances).mean()


def _profiles(stage: Tensor) -> Tensor:
    energy = stage.square()
    return F.normalize(torch.cat([energy.sum(3).flatten(1), energy.sum(2).flatten(1)], 1))


class SimpleCIL(_Cosine):
    """Zhou et al., 2023: a frozen backbone, and the cosine to each class's mean feature."""

    proxies = 1
    keeps_memory = False
    head_name = "cosine prototypes"

    @classmethod
    def trains(cls, plan: Plan, task: int) -> bool:
        # Without pretrained weights, the first task stands in for pretraining.
        return task == 0 and not plan.backbone.startswith(TIMM)

    @torch.no_grad()
    def finish_task(self, data: TaskData) -> None:
        assert isinstance(self.network.head, ProxyHead)
        for row, label in enumerate(range(self.old_classes, self.classes)):
            batches = data.batches.in_order(data.batches.of_classes(label, label + 1))
            features = torch.cat([self.network(images).features for images in batches])
            self.network.head.tasks[-1][row] = features.mean(0)
