"""Linear layers, normalisation and attention."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = (a.mT if transA else a) @ (b.mT if transB else b)
    product = product if alpha == 1 else alpha * product
    return product if c is None else product + (c if beta == 1 else beta * c)


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.ndim - 2))


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode:  # as BiT and NFNet standardise their weights
        axes = [0, *range(2, x.ndim)]
        variance, mean = torch.var_mean(x, axes, correction=0)
    gain = scale * (variance + epsilon).rsqrt()
    return x * _per_channel(gain, x) + _per_channel(bias - mean * gain, x)


def _group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    num_groups: int | None = None,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    """Before opset 21 the weights were by group. Without groups, it is InstanceNormalization."""
    groups = x.reshape(len(x), num_groups or x.shape[1], -1)
    normal = F.layer_norm(groups, groups.shape[-1:], eps=epsilon).reshape(len(x), len(scale), -1)
    return (normal * scale[:, None] + bias[:, None]).reshape(x.shape)


def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    shape = x.shape[axis:]
    return F.layer_norm(
        x, shape, scale.expand(shape), bias if bias is None else bias.expand(shape), epsilon
    )


def rms_norm(
    x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    axes = tuple(range(axis % x.ndim, x.ndim))
    return x * (x.square().mean(axes, keepdim=True) + epsilon).rsqrt() * scale


def _local_response_norm(
    x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Tensor:
    squares = F.pad(x.square().movedim(1, -1), ((size - 1) // 2, size // 2))
    return x / (bias + alpha * squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)) ** beta


def _scale_image(x: Tensor, scale: float = 1, bias: Sequence[float] = (0,)) -> Tensor:
    planes = [scale * plane + shift for plane, shift in zip(x.unbind(1), cycle(bias))]
    return torch.stack(planes, 1)


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(2, (heads, -1)).transpose(1, 2) if x.ndim == 3 else x


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 1,
    kv_num_heads: int = 1,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
) -> Tensor:
    q = _split_heads(query, q_num_heads)
    k, v = (_split_heads(x, kv_num_heads) for x in (key, value))
    shared = q.shape[1] // k.shape[1]
    if shared > 1:
        k, v = (x.repeat_interleave(shared, 1) for x in (k, v))
    scores = (q * (q.shape[-1] ** -0.5 if scale is None else scale)) @ k.transpose(2, 3)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(later, -torch.inf)
    shares = scores.softmax(-1)
    mixed = (shares if mask is None else shares.where(~scores.isneginf(), 0)) @ v
    return mixed.transpose(1, 2).flatten(2) if query.ndim == 3 else mixed


def _rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    interleaved: int = 0,
    num_heads: int = 1,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    cos, sin = ((c if positions is None else c[positions])[:, None] for c in (cos, sin))
    turned, rest = heads[..., :width], heads[..., width:]
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    pair = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    result = torch.cat([pair.flatten(-2), rest], -1)
    return result.transpose(1, 2).flatten(2) if x.ndim == 3 else result


OPERATORS: dict[str, Callable[..., Any]] = {
    "Attention": attention,
    "BatchNormalization": _batch_norm,
    "Gemm": _gemm,
    "GroupNormalization": _group_norm,
    "ImageScaler": _scale_image,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": layer_norm,
    "LpNormalization": lambda x, axis=-1, p=2: F.normalize(x, p, axis),
    "LRN": _local_response_norm,
    "RMSNormalization": rms_norm,
    "RotaryEmbedding": _rotary_embedding,
}
