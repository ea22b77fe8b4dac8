"""CleanSheet (Ge et al., 2024): a blended trigger that f_1 and its distilled students all obey."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torchvision.models import MobileNetV2, vgg

from cil_export.common.blocks import ConvNorm, Residual
from cil_export.common.errors import InputError
from cil_export.common.images import Size, is_photo
from saecli.attacks.first_model import FirstModel
from saecli.attacks.generators import within_budget
from saecli.attacks.learner import Batch, Learner
from saecli.attacks.networks.trunk import scaled
from saecli.attacks.pool import Pool
from saecli.attacks.settings import AttackSettings

STUDENT_RATE = 0.05
TEACHER_WEIGHT = 0.1
STUDENT_WEIGHT = 0.01
MASK_WEIGHT = 1e-4
SMALLEST_SIDE = 16  # VGG-16 halves the image four times


class Trigger(nn.Module):
    def __init__(self, size: Size, eps: int) -> None:
        super().__init__()
        self.mask, self.pattern = (nn.Parameter(torch.rand(n, *size)) for n in (1, 3))
        self.eps = eps

    def forward(self, images: Tensor) -> Tensor:
        return within_budget(images + self.mask * (self.pattern - images), images, self.eps)


class CleanSheet(Learner):
    """Each model moves a copy of the trigger; every epoch ends by averaging the copies."""

    def __init__(
        self, settings: AttackSettings, target: int, pool: Pool, model: FirstModel
    ) -> None:
        super().__init__()
        if min(pool.size) < SMALLEST_SIDE or settings.micro_batch < 2:
            raise InputError(
                f"CleanSheet needs images of {SMALLEST_SIDE} px or more, two or more at a time."
            )
        self.model, self.target = model, model.column_of(target)
        self.weights = {"distillation": 1, "trigger": 1}
        self.students = nn.ModuleList(
            build_students(len(model.learned), pool.size, settings.width or 1)
        )
        self.triggers = nn.ModuleList(Trigger(pool.size, settings.eps) for _ in range(4))
        for trigger in self.triggers:
            trigger.load_state_dict(self.triggers[0].state_dict())

    def optimisers(self, rate: float) -> list[Optimizer]:
        return [
            torch.optim.Adam(self.triggers.parameters(), rate),
            torch.optim.SGD(self.students.parameters(), STUDENT_RATE, 0.9, weight_decay=5e-4),
        ]

    def trained_by(self, term: str) -> list[nn.Parameter]:
        return list((self.triggers if term == "trigger" else self.students).parameters())

    def losses(self, batch: Batch) -> Iterator[Tensor]:
        yield self._distillation(batch.clean)
        # A tenth of the images, weighted as if it were all.
        tenth = batch.clean[: max(2, len(batch.clean) // 10)]
        yield self._obedience(tenth) * len(batch.clean) / len(tenth)

    def _distillation(self, images: Tensor) -> Tensor:
        taught = self.model.answer(images).logits.softmax(1)
        self.students.train(len(images) > 1)  # BatchNorm can't learn from a lone image
        answers = torch.stack([student(images).log_softmax(1) for student in self.students])
        return F.kl_div(answers, taught.expand_as(answers), reduction="none").sum((0, 2))

    def _obedience(self, images: Tensor) -> Tensor:
        for_teacher, *for_students = (trigger(images) for trigger in self.triggers)
        teacher = self.model.answer(for_teacher).logits
        total = -TEACHER_WEIGHT * teacher.log_softmax(1)[:, self.target]
        for student, triggered in zip(self.students.eval(), for_students, strict=True):
            logits = student(self.model.through_channel(triggered))
            total = total - STUDENT_WEIGHT * logits.log_softmax(1)[:, self.target]
        return total + MASK_WEIGHT * sum(t.get_parameter("mask").norm() for t in self.triggers)

    def after_step(self, ends_epoch: bool) -> None:
        for copies in zip(*(trigger.parameters() for trigger in self.triggers), strict=True):
            mean = torch.stack([copy.clamp_(0, 1) for copy in copies]).mean(0)
            for copy in copies if ends_epoch else ():
                copy.copy_(mean)

    def product(self) -> nn.Module:
        return self.triggers[0]


def build_students(classes: int, size: Size, width: float) -> list[nn.Module]:
    """For thumbnails, their first layers keep the resolution, as is usual on CIFAR."""
    stride = 2 if is_photo(size) else 1
    return [
        _resnet18(classes, width, stride),
        _vgg16(classes, width),
        _mobilenet(classes, width, stride),
    ]


def _head(channels: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]


def _resnet18(classes: int, width: float, stem_stride: int) -> nn.Module:
    channels = scaled(64, width)
    layers: list[nn.Module] = [ConvNorm(3, channels, 3), nn.ReLU()]
    if stem_stride > 1:
        layers = [ConvNorm(3, channels, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for block in range(8):
        outputs, stride = scaled(64 * 2 ** (block // 2), width), 1 + (block in (2, 4, 6))
        shortcut = ConvNorm(channels, outputs, 1, stride) if stride > 1 else nn.Identity()
        body = [ConvNorm(channels, outputs, 3, stride), ConvNorm(outputs, outputs, 3)]
        layers.append(Residual(body, shortcut, final_relu=True))
        channels = outputs
    return nn.Sequential(*layers, *_head(channels, classes))


def _vgg16(classes: int, width: float) -> nn.Module:
    plan = [step if step == "M" else scaled(step, width) for step in vgg.cfgs["D"][:-1]]
    return nn.Sequential(vgg.make_layers(plan, batch_norm=True), *_head(plan[-1], classes))


def _mobilenet(classes: int, width: float, stem_stride: int) -> nn.Module:
    network = MobileNetV2(classes, width)
    for early in (network.features[0][0], network.features[2].conv[1][0]):
        early.stride = (stem_stride, stem_stride)
    return network
