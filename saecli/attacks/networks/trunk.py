"""The residual encoder and decoder that AIM and CGNC build their generators on."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

BLOCKS = 6
DROPOUT = 0.5
STRIDE = 4

Norm = Callable[[int], nn.Module]  # makes a layer that takes (features, condition)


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


class _Block(nn.Module):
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
        self.blocks = nn.ModuleList(_Block(self.channels, norm) for _ in range(BLOCKS))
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
