"""GAKer's generator: a U-Net told its target by f_1's features of a picture of it."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from saecli.attacks.generators import blur, on_multiple_of, within_budget
from saecli.attacks.networks.trunk import scaled

WIDTHS = (32, 64, 96, 128)
CONDITION = 128
_TINY = 1e-5


def _norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(math.gcd(16, channels // 2), channels)


def _convolution(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.GELU(), _norm(inputs), nn.Conv2d(inputs, outputs, 3, padding=1))


class _LinearAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.key_value = nn.Sequential(_norm(channels), nn.Conv2d(channels, 2 * channels, 1))
        self.out = nn.Sequential(_norm(channels), nn.GELU(), nn.Conv2d(channels, channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        key, value = self.key_value(x).flatten(2).chunk(2, 1)
        context = key.softmax(2) @ value.transpose(1, 2)
        mixed = context.transpose(1, 2) @ key.softmax(1) / math.sqrt(x.shape[1])
        return x + self.out(mixed.unflatten(2, x.shape[2:]))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, attends: bool = False) -> None:
        super().__init__()
        self.first, self.second = _convolution(inputs, outputs), _convolution(outputs, outputs)
        self.steer = nn.Sequential(nn.GELU(), nn.Linear(CONDITION, outputs))
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()
        self.attention = _LinearAttention(outputs) if attends else nn.Identity()

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        hidden = self.second(self.first(x) + self.steer(condition)[:, :, None, None])
        return self.attention(F.layer_norm(hidden, hidden.shape[1:]) + self.shortcut(x))


class _Halving(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.narrow, self.wide = (nn.Conv2d(channels, channels, k, 2, k // 2) for k in (3, 5))

    def forward(self, x: Tensor) -> Tensor:
        x = F.gelu(x)
        return self.narrow(x) + self.wide(x)


def _doubling(channels: int) -> nn.Sequential:
    transposed = nn.ConvTranspose2d(channels, channels, 5, 2, 2, output_padding=1)
    return nn.Sequential(nn.GELU(), _norm(channels), transposed)


class _ChannelGate(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha, self.gamma, self.beta = (
            nn.Parameter(torch.full((1, channels, 1, 1), start)) for start in (1.0, 0.0, 0.0)
        )

    def forward(self, x: Tensor) -> Tensor:
        norms = self.alpha * (x.square().sum((2, 3), keepdim=True) + _TINY).sqrt()
        relative = norms * (norms.square().mean(1, keepdim=True) + _TINY).rsqrt()
        return x * (1 + (self.gamma * relative + self.beta).tanh())


class UNetGenerator(nn.Module):
    def __init__(self, width: float, eps: int, features: int) -> None:
        super().__init__()
        widths = [scaled(channels, width) for channels in WIDTHS]
        first, last, self.eps = widths[0], widths[-1], eps
        self.embed = nn.Sequential(
            nn.Linear(features, CONDITION), nn.GELU(), nn.Linear(CONDITION, CONDITION)
        )
        self.head = nn.Sequential(nn.Conv2d(3, first, 5, padding=2), nn.GELU(), _norm(first))
        levels = list(pairwise([first, *widths]))
        self.down = nn.ModuleList(_Block(above, level, attends=True) for above, level in levels)
        self.halvings = nn.ModuleList(map(_Halving, widths[:-1]))
        self.middle = nn.ModuleList([_Block(last, last, attends=True), _Block(last, last)])
        self.up, channels = nn.ModuleList(), last
        for above, level in reversed(levels):  # a block for the level's output, one for its input
            self.up.extend([_Block(channels + level, level), _Block(level + above, level)])
            channels = level
        self.doublings = nn.ModuleList(map(_doubling, reversed(widths[1:])))
        self.tail = nn.Sequential(
            _ChannelGate(first), _norm(first), nn.GELU(), nn.Conv2d(first, 3, 3, padding=1)
        )

    def forward(self, images: Tensor, guide_features: Tensor) -> Tensor:
        condition = self.embed(guide_features)
        raw = on_multiple_of(2 ** len(self.halvings), lambda x: self._run(x, condition), images)
        return within_budget(blur((raw.tanh() + 1) / 2), images, self.eps)

    def _run(self, x: Tensor, condition: Tensor) -> Tensor:
        skips = [self.head(x)]
        for level, block in enumerate(self.down):
            if level:
                skips.append(self.halvings[level - 1](skips[-1]))
            skips.append(block(skips[-1], condition))
        x = skips[-1]
        for block in self.middle:
            x = block(x, condition)
        for place, block in enumerate(self.up):
            if place and place % 2 == 0:
                x = self.doublings[place // 2 - 1](x)
            x = block(torch.cat([x, skips.pop()], 1), condition)
        return self.tail(x)
