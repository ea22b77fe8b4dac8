"""How a learned perturbation is held, put on images and projected, under each constraint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from cil_export.common.images import Size
from saecli.attacks.settings import Start
from saecli.common.budget import LEVELS
from saecli.models.differentiable import enlarged
from saecli.perturbations.base import AnyPerturbation
from saecli.perturbations.pasting import POSE_VALUES, paste
from saecli.perturbations.patch import Patch
from saecli.perturbations.square import plain_patterns
from saecli.perturbations.universal import Perturbation
from saecli.threats.constraints import Constraint, Sticker

GREY = 0.5
SMALLEST_CROPPED = 160  # of a smaller image's crop, a usual network would see mostly edges
STRIDE = 32  # pixels between the cells of a usual network's last feature map


@dataclass(frozen=True)
class Added:
    """δ, for images of `size`. With a `tile`, it is one pattern of that size, repeated."""

    size: Size
    eps: int
    tile: Size | None = None

    pose_values: ClassVar[int] = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return 3, *(self.tile or self.size)

    @property
    def bound(self) -> float:
        return float32_at_most(self.eps / LEVELS)

    def apply(self, clean: Tensor, values: Tensor, poses: Tensor) -> Tensor:
        return (clean + repeated(values, self.size)).clamp(0, 1)

    def perturbation(self, values: Tensor, target: str, facts: dict[str, Any]) -> AnyPerturbation:
        return Perturbation(repeated(values, self.size).cpu().numpy(), target, self.eps, facts)

    def values_of(self, earlier: AnyPerturbation) -> Tensor:
        """One of another budget or size is stretched to ours."""
        assert isinstance(earlier, Perturbation)
        whole = enlarged(torch.tensor(earlier.delta)[None], self.size)[0]
        return whole[:, : self.shape[1], : self.shape[2]] * self.eps / earlier.eps


@dataclass(frozen=True)
class Pasted:
    """A sticker, held as its colours' distances from grey."""

    size: Size
    share: float

    pose_values: ClassVar[int] = POSE_VALUES
    bound: ClassVar[float] = GREY

    @property
    def shape(self) -> tuple[int, ...]:
        side = max(2, round(math.sqrt(self.share * self.size[0] * self.size[1])))
        return 3, side, side

    def apply(self, clean: Tensor, values: Tensor, poses: Tensor) -> Tensor:
        return paste(clean, values + GREY, self.share, poses)

    def perturbation(self, values: Tensor, target: str, facts: dict[str, Any]) -> AnyPerturbation:
        return Patch((values + GREY).cpu().numpy(), self.size, target, facts)

    def values_of(self, earlier: AnyPerturbation) -> Tensor:
        assert isinstance(earlier, Patch)
        side = self.shape[-1]
        return enlarged(torch.tensor(earlier.colours)[None], (side, side))[0] - GREY


Form = Added | Pasted


def form_of(constraint: Constraint, size: Size) -> Form:
    if isinstance(constraint, Sticker):
        return Pasted(size, constraint.share)
    return Added(size, constraint.eps)


def starts(form: Form, start: Start, seed: int) -> list[Tensor]:
    """The values that an attack may begin from. Each spends the whole budget."""
    _, height, width = form.shape
    signs = [np.random.RandomState(seed).choice([-1, 1], (height, width, 3))]
    if start == "flat":
        signs = plain_patterns((height, width), seed)
    return [form.bound * torch.tensor(each).permute(2, 0, 1) for each in signs]


def has_room_for_crops(form: Form) -> bool:
    """And so for a repeated tile."""
    return isinstance(form, Added) and min(form.size) >= SMALLEST_CROPPED


def repeated(pattern: Tensor, size: Sequence[int]) -> Tensor:
    if pattern.shape[-2:] == tuple(size):
        return pattern
    copies = [math.ceil(side / part) for side, part in zip(size, pattern.shape[-2:], strict=True)]
    return pattern.tile(copies)[..., : size[0], : size[1]]


def float32_at_most(value: float) -> float:
    nearest = np.float32(value)
    return float(nearest if float(nearest) <= value else np.nextafter(nearest, np.float32(0)))
