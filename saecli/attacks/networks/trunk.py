"""AIM's and CGNC's generators, and the residual encoder and decoder that both are built on."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from saecli.attacks.generators import blur, on_multiple_of, within_budget
from saecli.common.budget import LEVELS

BLOCKS = 6
DROPOUT = 0.5
STRIDE = 4

Norm = Callable[[int], nn.Module]  # makes a layer that takes (features, condition)
PURIFIED = 16
BLOCKS_BEFORE_ATTENTION = (2, 4)


def scaled(channels: int, width: float) -> int:
    # With four channels, torch's strided 1×1 convolution corrupts memory on a CPU.
    return 4 * max(2, round(channels * width / 4))


def _reflecting(inputs: int, outputs: int, kernel: int, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, 1, kernel // 2, bias=bias, padding_mode="reflect")


class _Layer(nn.Module):
    def __init__(self, convolution: nn.Conv2d | nn.ConvTranspose2d, norm: Norm) -> None:
        super().__init__()
        self.convolution, self.norm = convolution, norm(convolution.out_channels)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return self.norm(self.convolution(x), condition)


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int, norm: Norm) -> None:
        super().__init__()
        self.first = _Layer(_reflecting(channels, channels, 3), norm)
        self.second = _Layer(_reflecting(channels, channels, 3), norm)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        hidden = F.dropout(self.first(x, condition).relu(), DROPOUT, self.training)
        return x + self.second(hidden, condition)


class Trunk(nn.Module):
    """Gives three unbounded channels. `extra` more reach each encoder layer through `feed`."""

    def __init__(self, width: float, norm: Norm, extra: int = 0) -> None:
        super().__init__()
        outer, middle, self.channels = (scaled(channels, width) for channels in (64, 128, 256))
        down = [
            nn.Conv2d(inputs + extra, outputs, 3, 2, 1, bias=False)
            for inputs, outputs in ((outer, middle), (middle, self.channels))
        ]
        up = [
            nn.ConvTranspose2d(inputs, outputs, 3, 2, 1, output_padding=1, bias=False)
            for inputs, outputs in ((self.channels, middle), (middle, outer))
        ]
        encoder = [_reflecting(3 + extra, outer, 7), *down]
        self.encoder = nn.ModuleList(_Layer(convolution, norm) for convolution in encoder)
        self.blocks = nn.ModuleList(_ResidualBlock(self.channels, norm) for _ in range(BLOCKS))
        self.decoder = nn.ModuleList(_Layer(convolution, norm) for convolution in up)
        self.tail = _reflecting(outer, 3, 7, bias=True)

    def feed(self, x: Tensor, condition: Tensor) -> Tensor:
        return x

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        for layer in self.encoder:
            x = layer(self.feed(x, condition), condition).relu()
        for block in self.blocks:
            x = block(x, condition)
        for layer in self.decoder:
            x = layer(x, condition).relu()
        return self.tail(x)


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
    """AIM's: every norm is steered by a picture of the target."""

    def __init__(self, width: float, eps: int) -> None:
        super().__init__()
        self.trunk = Trunk(width, lambda channels: _GuidedNorm(channels, scaled(128, width)))
        self.eps = eps

    def forward(self, images: Tensor, guides: Tensor) -> Tensor:
        raw = on_multiple_of(STRIDE, lambda padded: self.trunk(padded, guides), images)
        return within_budget((raw.tanh() + 1) / 2, images, self.eps)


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
    """CGNC's: it is told its target by a CLIP text embedding."""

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
