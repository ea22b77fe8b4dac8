"""Operators that only move values about."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from saecli.models.operators.refusal import Unsupported
from saecli.models.operators.windows import pad


def _reshape(x: Tensor, shape: list[int], allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape)])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    axes = axes if isinstance(axes, list) else [axes]
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _slice(
    x: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    cuts = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    for axis, start, end, step in cuts:
        if step < 0:  # torch only steps forwards
            x, start, end = x.flip(axis), -1 - start, -1 - end
        x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, abs(step)),)]
    return x


def _split(
    x: Tensor, split: list[int] | None = None, axis: int = 0, num_outputs: int = 0, *, outputs: int
) -> tuple[Tensor, ...]:
    return x.split(split or math.ceil(x.shape[axis] / outputs), axis)


def _split_to_sequence(
    x: Tensor, split: Any = None, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    return list(x.split(split or 1, axis) if split or keepdims else x.unbind(axis))


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    chosen = x.index_select(axis, indices.flatten() % x.shape[axis])
    return chosen.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        pairs = zip(x, indices, strict=True)
        return torch.stack([_gather_nd(part, chosen, batch_dims - 1) for part, chosen in pairs])
    return x[indices.unbind(-1)]


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    if reduction not in ("none", "add"):
        raise Unsupported(f"the reduction {reduction!r}")
    return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")


def _pad(
    x: Tensor,
    pads: list[int],
    fill: Any = None,
    axes: list[int] | None = None,
    mode: str = "constant",
    value: float = 0,
) -> Tensor:
    before, after = [0] * x.ndim, [0] * x.ndim
    for place, axis in enumerate(axes or range(x.ndim)):
        before[axis], after[axis] = pads[place], pads[place + len(pads) // 2]
    crops = zip(x.shape, before, after, strict=True)
    if min(pads) < 0 and (mode != "constant" or any(n + min(a, b, a + b) < 0 for n, a, b in crops)):
        raise Unsupported("these negative pads")
    if mode == "constant":
        return pad(x, before + after, (fill[0] if isinstance(fill, list) else fill) or value)
    for axis, length in enumerate(x.shape):
        if before[axis] or after[axis]:
            places = torch.arange(-before[axis], length + after[axis], device=x.device)
            mirrored = length - 1 - (length - 1 - places.abs()).abs()
            sources = {
                "edge": places.clamp(0, length - 1),
                "reflect": mirrored,
                "wrap": places % length,
            }
            x = x.index_select(axis, sources[mode])
    return x


def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return torch.pixel_shuffle(x, blocksize)


def _space_to_depth(x: Tensor, blocksize: int) -> Tensor:
    by_channel = torch.pixel_unshuffle(x, blocksize).unflatten(1, (-1, blocksize**2))
    return by_channel.transpose(1, 2).flatten(1, 2)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Concat": lambda *inputs, axis: torch.cat(inputs, axis),
    "DepthToSpace": _depth_to_space,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices % x.shape[axis]),
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Reshape": _reshape,
    "ScatterND": _scatter_nd,
    "SequenceAt": lambda sequence, position: sequence[position],
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes),
    "Tile": lambda x, repeats: x.repeat(repeats),
    "Transpose": lambda x, perm=None: x.permute(perm or [*reversed(range(x.ndim))]),
    "Trilu": lambda x, diagonal=0, upper=1: x.triu(diagonal) if upper else x.tril(diagonal),
    "Unsqueeze": _unsqueeze,
}
