"""The one network type: a trunk, one or more backbones on it, and a head over their features."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cil_export.common.blocks import freeze
from cil_export.common.images import (
    CIFAR_STATISTICS,
    IMAGENET_STATISTICS,
    THUMBNAIL_SIDE,
    Statistics,
)
from cil_export.networks.heads import linear_head
from cil_export.networks.resnet import Backbone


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
