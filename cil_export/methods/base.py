"""Plain training on new images plus memory. A method overrides only what differs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from cil_export.batches import Batches
from cil_export.common.settings import Frozen
from cil_export.networks.backbones import Backbone, PretrainedBackbone, build_resnet
from cil_export.networks.classifier import Classifier, linear_head, usual_statistics
from cil_export.plan import TIMM, Plan
from cil_export.schedules import StageName


@dataclass(frozen=True)
class Stage:
    """One run of the training loop."""

    name: StageName
    network: Classifier
    parameters: list[nn.Parameter]
    loss: Callable[[Tensor, Tensor], Tensor]
    # Called when the stage begins, since the choice may depend on the stages before it.
    choose_images: Callable[[], np.ndarray]


@dataclass(frozen=True)
class TaskData:
    batches: Batches
    memory: np.ndarray
    indices: np.ndarray  # the new classes' images and the memory


class Method(nn.Module):
    """Its state dictionary holds all that training changes, so resuming needs no hooks."""

    keeps_memory: ClassVar[bool] = True  # of old images
    cosine: ClassVar[bool] = False
    needs_stages: ClassVar[bool] = False  # it reaches inside the backbone, so that must be ours
    has_student: ClassVar[bool] = False
    head_name: ClassVar[str] = "linear"
    Options: ClassVar[type[Frozen]] = Frozen  # declares the settings that only this method has
    batch_indices: Tensor  # during a loss: each image's place among the training images

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        self.task = 0
        self.network = self.first_network()

    @cached_property
    def options(self) -> Any:
        return self.Options.model_validate(self.plan.options)

    @property
    def old_classes(self) -> int:
        return self.plan.classes_after(self.task - 1)

    @property
    def classes(self) -> int:
        return self.plan.classes_after(self.task)

    def first_network(self) -> Classifier:
        if self.plan.backbone.startswith(TIMM):
            pretrained = PretrainedBackbone(self.plan.backbone, self.plan.image_size)
            return Classifier(pretrained, self.first_head(pretrained), pretrained.statistics)
        backbone = build_resnet(
            self.plan.backbone,
            cosine=self.cosine,
            denoise=self.plan.defense == "denoise",
            wide_stem=self.plan.wide_stem,
        )
        return Classifier(
            backbone, self.first_head(backbone), usual_statistics(self.plan.image_size)
        )

    def first_head(self, backbone: Backbone) -> nn.Module:
        return linear_head(backbone.width, self.classes)

    def next_task(self) -> None:
        self.task += 1
        self.grow()

    def grow(self) -> None:
        """Give the networks their shape for the task that has just begun."""
        self.network.grow_head(self.classes)

    @classmethod
    def trains(cls, plan: Plan, task: int) -> bool:
        """Otherwise the task has no stages, and only its `finish` hooks run."""
        return True

    def stages(self, data: TaskData) -> list[Stage]:
        parameters = trainable(self.parameters())
        if self.task == 0:
            return [Stage("first", self.network, parameters, self.first_loss, lambda: data.indices)]
        return self.update_stages(
            Stage("update", self.network, parameters, self.loss, lambda: data.indices), data
        )

    def update_stages(self, update: Stage, data: TaskData) -> list[Stage]:
        return [update]

    def first_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.network(images).logits, labels)

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """Of every task but the first, which has `first_loss`."""
        return self.first_loss(images, labels)

    def finish_update(self) -> None:
        """Runs once, after the last stage of every task but the first."""

    def finish_task(self, data: TaskData) -> None:
        """Runs last in every task, in evaluation mode. `data.memory` is the renewed memory."""

    def predictor(self) -> Classifier:
        """A frozen copy of the network that the method is scored with."""
        return self.network.frozen_copy()


class Distilling(Method):
    """A method that keeps the previous task's network as a teacher."""

    teacher: Classifier

    def next_task(self) -> None:
        self.teacher = self.predictor()
        super().next_task()


def trainable(parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    return [parameter for parameter in parameters if parameter.requires_grad]


class Finetune(Method):
    """No memory, and only the new classes' logits are trained."""

    keeps_memory = False

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        old = self.old_classes
        return F.cross_entropy(self.network(images).logits[:, old:], labels - old)
