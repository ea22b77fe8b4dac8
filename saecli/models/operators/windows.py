"""Convolution, pooling and resizing."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from saecli.models.operators.refusal import Unsupported, refuse_any
from saecli.models.runtime import run_operator

Numbers = list[int] | None


def pad(x: Tensor, pads: Sequence[int], value: float = 0) -> Tensor:
    """`pads` holds the last axes' beginnings, and then their ends."""
    pairs = list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))
    pairs = [(0, 0)] * (x.ndim - len(pairs)) + pairs
    # In the order of memory: under vmap, torch would give up the faster channels-last layout.
    order = [0, 2, 3, 1] if x.ndim == 4 and x.stride(1) == 1 else list(range(x.ndim))
    padded = F.pad(x.permute(order), [n for axis in order[::-1] for n in pairs[axis]], value=value)
    return padded.permute([order.index(axis) for axis in range(x.ndim)])


class Window:
    def __init__(
        self,
        x: Tensor,
        kernel_shape: Sequence[int],
        strides: Numbers = None,
        dilations: Numbers = None,
        pads: Numbers = None,
        auto_pad: str = "NOTSET",
        **unknown: Any,
    ) -> None:
        refuse_any(**unknown)
        self.kernel, self.rank = list(kernel_shape), len(kernel_shape)
        self.strides, self.dilations = strides or [1] * self.rank, dilations or [1] * self.rank
        self.pads = pads or [0] * 2 * self.rank
        if auto_pad.startswith("SAME"):
            axes = zip(x.shape[2:], self.kernel, self.strides, self.dilations, strict=True)
            totals = [
                max(0, (math.ceil(n / s) - 1) * s + (k - 1) * d + 1 - n) for n, k, s, d in axes
            ]
            less, more = [n // 2 for n in totals], [n - n // 2 for n in totals]
            self.pads = less + more if auto_pad == "SAME_UPPER" else more + less

    def padded(self, x: Tensor, value: float = 0, pools: bool = False) -> tuple[Tensor, list[int]]:
        """With the padding that is left to torch: even, and for pooling at most half a kernel."""
        before, after = self.pads[: self.rank], self.pads[self.rank :]
        is_wide = pools and any(2 * n > k for n, k in zip(before, self.kernel, strict=True))
        if before == after and not is_wide:
            return x, before
        return pad(x, self.pads, value), [0] * self.rank


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, group: int = 1, **window: Any
) -> Tensor:
    window["kernel_shape"] = weight.shape[2:]
    frame = Window(x, **window)
    x, padding = frame.padded(x)
    weight, bias = weight.to(x.dtype), bias if bias is None else bias.to(x.dtype)
    run = (F.conv1d, F.conv2d, F.conv3d)[frame.rank - 1]
    return run(x, weight, bias, frame.strides, padding, frame.dilations, group)


def _transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    group: int = 1,
    output_padding: Numbers = None,
    **window: Any,
) -> Tensor:
    window["kernel_shape"] = weight.shape[2:]
    if window.get("auto_pad", "").startswith("SAME"):
        raise Unsupported("auto_pad")
    frame = Window(x, **window)
    run = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[frame.rank - 1]
    whole = run(x, weight, bias, frame.strides, 0, output_padding or 0, group, frame.dilations)
    return pad(whole, [-n for n in frame.pads])


def _max_pool(x: Tensor, ceil_mode: int = 0, storage_order: int = 0, **window: Any) -> Tensor:
    frame = Window(x, **window)
    x, padding = frame.padded(x, -math.inf, pools=True)
    run = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[frame.rank - 1]
    named: dict[str, Any] = {"stride": frame.strides, "padding": padding}  # for SoftGradients
    return run(x, frame.kernel, dilation=frame.dilations, ceil_mode=bool(ceil_mode), **named)


def _max_pool_channels_last(x: Tensor, **window: Any) -> Tensor:
    return _max_pool(x.float().movedim(-1, 1), **window).movedim(1, -1)


def window_means(
    x: Tensor, kernel: list[int], stride: list[int], padding: list[int], ceil_mode: bool
) -> Tensor:
    """On CUDA, torch's own padding gives a channels-last map a wrong gradient (its #188344)."""
    run = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[len(kernel) - 1]
    if x.is_cpu or not any(padding):
        return run(x, kernel, stride, padding, ceil_mode)
    means = run(pad(x, [*padding, *padding]), kernel, stride, 0, ceil_mode)
    # A window that begins in the padding at the end doesn't count.
    axes = zip(x.shape[2:], padding, stride, strict=True)
    kept = [slice(math.ceil((n + before) / step)) for n, before, step in axes]
    return means[slice(None), slice(None), *kept]


def average_pool(
    x: Tensor, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Tensor:
    frame = Window(x, **window)
    if set(frame.dilations) != {1}:
        raise Unsupported("dilations")

    def means(values: Tensor) -> Tensor:
        values, padding = frame.padded(values, pools=True)
        return window_means(values, frame.kernel, frame.strides, padding, bool(ceil_mode))

    if count_include_pad or not any(frame.pads):
        return means(x)
    return means(x) / means(torch.ones(1, 1, *x.shape[2:], device=x.device))


def _resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Numbers = None,
    axes: Numbers = None,
    *,
    opset: int,
    **how: Any,
) -> Tensor:
    if opset < 11:  # then it took the scales second, and had one way to place the samples
        scales = scales or roi
        how |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if how.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Unsupported("a region")
    if sizes and how.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Unsupported("keep_aspect_ratio_policy")
    for axis, wanted in zip(axes or range(x.ndim), sizes or scales, strict=True):
        if wanted != (x.shape[axis] if sizes else 1):
            matrix = _resizing(x.shape[axis], wanted, bool(sizes), tuple(how.items()), x.device)
            x = (x.movedim(axis, -1) @ matrix).movedim(-1, axis)
    return x


@lru_cache(maxsize=64)
def _resizing(
    length: int, wanted: float, is_size: bool, how: tuple[Any, ...], device: torch.device
) -> Tensor:
    """Resizing an axis is linear, so onnxruntime's answer for the identity is its matrix."""
    amounts = np.array([1, 1, length, wanted]) if is_size else np.array([1, 1, 1, wanted], "f")
    identity = np.eye(length, dtype=np.float32)[None, None]
    matrix = run_operator("Resize", [identity, None, *[None] * is_size, amounts], **dict(how))
    return torch.tensor(matrix[0, 0], device=device)


def _columns_to_image(
    x: Tensor, image_shape: list[int], block_shape: list[int], **window: Any
) -> Tensor:
    frame = Window(x, block_shape, **window)
    if frame.rank != 2 or frame.pads[:2] != frame.pads[2:]:
        raise Unsupported("uneven padding, or other than two axes")
    sizes = image_shape, frame.kernel, frame.dilations, frame.pads[: frame.rank], frame.strides
    return F.fold(x, *map(tuple, sizes))


OPERATORS: dict[str, Callable[..., Any]] = {
    "AveragePool": average_pool,
    "Col2Im": _columns_to_image,
    "Conv": convolution,
    "ConvTranspose": _transposed_convolution,
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(tuple(range(2, x.ndim)), keepdim=True),
    "MaxPool": _max_pool,
    "Resize": _resize,
    "Upsample": _resize,
    "com.microsoft.NhwcMaxPool": _max_pool_channels_last,
}
