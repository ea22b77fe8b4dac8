"""Convolutions with weights that never change. A CPU does two kinds far faster, rearranged."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from saecli.models.operators.windows import Window, convolution, pad

SMALL_MAP = 4  # positions
FEW_CHANNELS = 4


class FixedConvolution:
    """For inputs of one size, in float32 or bfloat16."""

    def __init__(self) -> None:
        self.prepared: dict[torch.dtype, Tensor] = {}

    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, group: int = 1, **window: Any
    ) -> Tensor:
        bias = bias if bias is None else bias.to(x.dtype)
        if x.is_cpu and group == 1:
            if math.prod(x.shape[2:]) <= SMALL_MAP < math.prod(weight.shape[2:]):
                return self._as_matrix(x, weight, bias, window)
            if x.shape[1] <= FEW_CHANNELS:
                window["kernel_shape"] = weight.shape[2:]
                frame = Window(x, **window)
                if (frame.strides, frame.dilations) == ([2, 2], [1, 1]):
                    return self._in_blocks(x, weight, bias, frame)
        alike = weight if weight.dtype == x.dtype else self._once(x, lambda: weight)
        return convolution(x, alike, bias, group, **window)

    def _once(self, x: Tensor, prepare: Callable[[], Tensor]) -> Tensor:
        if x.dtype not in self.prepared:
            self.prepared[x.dtype] = prepare().to(x.dtype)
        return self.prepared[x.dtype]

    def _as_matrix(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, window: dict[str, Any]
    ) -> Tensor:
        """On a map smaller than its kernel, a convolution mostly multiplies padding."""

        def matrix() -> Tensor:
            positions, taps = math.prod(x.shape[2:]), math.prod(weight.shape[2:])
            each_position = torch.eye(positions).view(positions, 1, *x.shape[2:])
            each_tap = torch.eye(taps).view(taps, 1, *weight.shape[2:])
            meets = convolution(each_position, each_tap, **window)
            return torch.einsum("pt...,oit->pi...o", meets, weight.flatten(2)).contiguous()

        y = torch.tensordot(x.flatten(2).mT, self._once(x, matrix), 2)
        return (y if bias is None else y + bias).movedim(-1, 1)

    def _in_blocks(self, x: Tensor, weight: Tensor, bias: Tensor | None, frame: Window) -> Tensor:
        """A gradient to so few channels is slow. Each 2×2 block as one position has more."""
        blocks = self._once(x, lambda: _blocks(pad(weight, [0, 0, *(n % 2 for n in frame.kernel)])))
        before, after = frame.pads[:2], []
        for axis, kernel in enumerate(frame.kernel):
            length = x.shape[2 + axis] + before[axis]
            strides = (length + frame.pads[2 + axis] - kernel) // 2
            after.append(2 * strides + kernel + kernel % 2 - length)
        return F.conv2d(_blocks(pad(x, [*before, *after])), blocks, bias)


def _blocks(x: Tensor) -> Tensor:
    """As `pixel_unshuffle`, but it stays channels-last."""
    images, channels, height, width = x.shape
    rows = x.movedim(1, -1).reshape(images, height // 2, 2, width // 2, 2, channels)
    return rows.transpose(2, 3).flatten(3).movedim(-1, 1)
