"""The one network type: a trunk, one or more backbones on it, and a head over their features."""

import copy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cil_export.common.blocks import freeze
from cil_export.common.images import (
    CIFAR_STATISTICS,
    IMAGENET_STATISTICS,
    THUMBNAIL_SIDE,
    Statistics,
)
from cil_export.networks.backbones import Backbone

PROXIES = 10


def usual_statistics(image_size: int) -> Statistics:
    return CIFAR_STATISTICS if image_size <= THUMBNAIL_SIDE else IMAGENET_STATISTICS


class Output(NamedTuple):
    logits: Tensor
    features: Tensor  # of all backbones, oldest first
    maps: list[Tensor]  # the newest backbone's stages


class Classifier(nn.Module):
    """Takes RGB NCHW images in [0,1]."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone, head: nn.Module, statistics: Statistics) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(statistics[0]).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor(statistics[1]).view(1, 3, 1, 1))
        self.trunk: nn.Module = nn.Identity()
        self.backbones = nn.ModuleList([backbone])
        self.backbone_width = backbone.width
        self.head = head
        self.correction: nn.Module = nn.Identity()

    @property
    def width(self) -> int:
        return self.backbone_width * len(self.backbones)

    def forward(self, images: Tensor) -> Output:
        shared = self.trunk((images - self.mean) / self.std)
        maps = [backbone(shared) for backbone in self.backbones]
        pooled = [stages[-1].mean((2, 3)) for stages in maps]
        features = torch.cat(pooled, 1) if len(pooled) > 1 else pooled[0]
        return Output(self.correction(self.head(features)), features, maps[-1])

    def grow_head(self, classes: int) -> None:
        self.head = linear_head(self.width, classes, self.head)

    def add_backbone(self) -> None:
        """Freeze the newest backbone and go on with a trainable copy of it."""
        successor = copy.deepcopy(self.backbones[-1])
        freeze(self.backbones[-1])
        self.backbones.append(successor)

    def frozen_copy(self) -> "Classifier":
        twin = copy.deepcopy(self).eval()
        freeze(twin)
        return twin


def linear_head(features: int, classes: int, previous: nn.Module | None = None) -> nn.Linear:
    """A fresh head, with the previous one's weights in its top-left corner."""
    head = nn.Linear(features, classes)
    nn.init.kaiming_uniform_(head.weight, nonlinearity="linear")
    nn.init.zeros_(head.bias)
    if previous is not None:
        assert isinstance(previous, nn.Linear)
        with torch.no_grad():
            head.weight[: previous.out_features, : previous.in_features] = previous.weight
            head.bias[: previous.out_features] = previous.bias
    return head


@torch.no_grad()
def align_weights(head: nn.Module, old_classes: int) -> None:
    """Scale the new classes' rows to the old ones' mean norm."""
    assert isinstance(head, nn.Linear)
    norms = head.weight.norm(dim=1)
    head.weight[old_classes:] *= norms[:old_classes].mean() / norms[old_classes:].mean()


class ProxyHead(nn.Module):
    """PODNet's head: a soft maximum of the cosines to each class's proxies."""

    def __init__(self, features: int, proxies: int = PROXIES) -> None:
        super().__init__()
        self.features, self.proxies = features, proxies
        self.tasks = nn.ParameterList()
        self.sigma = nn.Parameter(torch.ones(1))

    def add_classes(self, count: int) -> None:
        self.tasks.requires_grad_(False)
        bound = self.features**-0.5
        self.tasks.append(torch.empty(count * self.proxies, self.features).uniform_(-bound, bound))

    def forward(self, features: Tensor) -> Tensor:
        proxies = F.normalize(torch.cat(list(self.tasks)), dim=1)
        cosines = F.linear(F.normalize(features, dim=1), proxies).unflatten(1, (-1, self.proxies))
        return self.sigma * (cosines.softmax(2) * cosines).sum(2)


class BiasCorrection(nn.Module):
    """BiC's pairs: each task's logits z become αz + β."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []
        self.pairs = nn.ParameterList()

    def add_classes(self, count: int) -> None:
        self.sizes.append(count)
        self.pairs.append(torch.tensor([1.0, 0.0]))

    def per_class(self) -> tuple[Tensor, Tensor]:
        rows = [pair.expand(size, 2) for pair, size in zip(self.pairs, self.sizes, strict=True)]
        alpha, beta = torch.cat(rows).unbind(1)
        return alpha, beta

    def forward(self, logits: Tensor) -> Tensor:
        alpha, beta = self.per_class()
        return alpha * logits + beta

    @torch.no_grad()
    def fold_into(self, head: nn.Module) -> None:
        assert isinstance(head, nn.Linear)
        head.weight *= self.per_class()[0][:, None]
        head.bias.copy_(self(head.bias))


class NearestMeanHead(nn.Module):
    """Minus the squared distance between unit-length features and each class's prototype."""

    prototypes: Tensor

    def __init__(self, prototypes: Tensor) -> None:
        super().__init__()
        self.register_buffer("prototypes", prototypes)

    def forward(self, features: Tensor) -> Tensor:
        return 2 * F.linear(F.normalize(features, dim=1), self.prototypes) - 2
