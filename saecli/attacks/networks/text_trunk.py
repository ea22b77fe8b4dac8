"""CGNC's generator: the trunk, told its target by a CLIP text embedding."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from saecli.attacks.generators import blur, on_multiple_of
from saecli.attacks.networks.trunk import STRIDE, Trunk
from saecli.common.budget import LEVELS

PURIFIED = 16
BLOCKS_BEFORE_ATTENTION = (2, 4)


class _PlainNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor, texts: Tensor) -> Tensor:
        return self.norm(x)


class _Attention(nn.Module):
    """With one head."""

    def __init__(self, channels: int, context: int) -> None:
        super().__init__()
        self.query = nn.Linear(channels, channels, bias=False)
        self.key_value = nn.Linear(context, 2 * channels, bias=False)
        self.out = nn.Linear(channels, channels)

    def forward(self, tokens: Tensor, context: Tensor) -> Tensor:
        key, value = self.key_value(context).chunk(2, -1)
        scores = self.query(tokens) @ key.transpose(1, 2) / math.sqrt(key.shape[2])
        return self.out(scores.softmax(2) @ value)


class _Transformer(nn.Module):
    def __init__(self, channels: int, text_width: int) -> None:
        super().__init__()
        self.enter = nn.Sequential(
            nn.GroupNorm(math.gcd(32, channels), channels), nn.Conv2d(channels, channels, 1)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(channels) for _ in range(3))
        self.to_self, self.to_text = (_Attention(channels, n) for n in (channels, text_width))
        self.expand = nn.Linear(channels, 8 * channels)
        self.contract = nn.Linear(4 * channels, channels)
        self.leave = nn.Conv2d(channels, channels, 1)
        for parameter in self.leave.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, texts: Tensor) -> Tensor:
        tokens = self.enter(x).flatten(2).transpose(1, 2)
        normed = self.norms[0](tokens)
        tokens = tokens + self.to_self(normed, normed)
        tokens = tokens + self.to_text(self.norms[1](tokens), texts[:, None])
        values, gates = self.expand(self.norms[2](tokens)).chunk(2, -1)
        tokens = tokens + self.contract(values * F.gelu(gates))
        return x + self.leave(tokens.transpose(1, 2).unflatten(2, x.shape[2:]))


class TextGenerator(Trunk):
    def __init__(self, width: float, eps: int, text_width: int) -> None:
        super().__init__(width, _PlainNorm, PURIFIED)
        self.eps, self.purify = eps, spectral_norm(nn.Linear(text_width, PURIFIED))
        for place in reversed(BLOCKS_BEFORE_ATTENTION):
            self.blocks.insert(place, _Transformer(self.channels, text_width))

    def feed(self, x: Tensor, condition: Tensor) -> Tensor:
        tiled = self.purify(condition)[:, :, None, None].expand(x.shape[0], -1, *x.shape[2:])
        return torch.cat([x, tiled], 1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        raw = on_multiple_of(STRIDE, lambda padded: Trunk.forward(self, padded, condition), x)
        return (x + self.eps / LEVELS * blur(raw.tanh())).clamp(0, 1)
