"""AIM's generator: the trunk, with every norm steered by a picture of the target."""

import torch.nn.functional as F
from torch import Tensor, nn

from saecli.attacks.generators import on_multiple_of, within_budget
from saecli.attacks.networks.trunk import STRIDE, Trunk, scaled


class _GuidedNorm(nn.Module):
    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels, affine=False)
        self.read = nn.Conv2d(3, hidden, 3, padding=1)
        self.scale = nn.Conv2d(hidden, channels, 3, padding=1)
        self.shift = nn.Conv2d(hidden, channels, 3, padding=1)

    def forward(self, x: Tensor, guides: Tensor) -> Tensor:
        semantics = self.read(F.interpolate(guides, x.shape[2:], mode="bilinear")).relu()
        return self.norm(x) * (1 + self.scale(semantics)) + self.shift(semantics)


class GuidedGenerator(nn.Module):
    def __init__(self, width: float, eps: int) -> None:
        super().__init__()
        self.trunk = Trunk(width, lambda channels: _GuidedNorm(channels, scaled(128, width)))
        self.eps = eps

    def forward(self, images: Tensor, guides: Tensor) -> Tensor:
        raw = on_multiple_of(STRIDE, lambda padded: self.trunk(padded, guides), images)
        return within_budget((raw.tanh() + 1) / 2, images, self.eps)
