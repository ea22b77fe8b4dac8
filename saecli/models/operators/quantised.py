"""Quantisation. Whole numbers are held as floats, and gradients pass the rounding unchanged."""

from collections.abc import Callable
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from saecli.models.operators.arithmetic import element_type
from saecli.models.operators.fused import self_attention
from saecli.models.operators.refusal import refuse_any
from saecli.models.operators.windows import convolution


def _rounded(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """A calibrated range may end just short of white, so the gradient goes one step further."""
    smooth = x.clamp(low - 1, high + 1)
    return smooth + (x.round().clamp(low, high) - smooth).detach()


def _along(values: Tensor | None, x: Tensor, axis: int) -> Tensor:
    """Scales or zero points, shaped to meet `x`."""
    if values is None:
        return torch.zeros((), device=x.device)
    if values.ndim == 1 and len(values) > 1:
        values = values.reshape(-1, *[1] * (x.ndim - axis % x.ndim - 1))
    return values.float()


def _quantise(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1, **form: int
) -> Tensor:
    refuse_any(block_size=form.get("block_size") or None)
    declared = element_type(form.get("output_dtype") or TensorProto.UINT8)
    limits, offset = torch.iinfo(declared if zero is None else zero.dtype), _along(zero, x, axis)
    steps = x / _along(scale, x, axis)
    return _rounded(steps, limits.min - offset, limits.max - offset) + offset


def _dequantise(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1, **form: int
) -> Tensor:
    refuse_any(block_size=form.get("block_size") or None)  # only weights, long folded, have blocks
    return (x.float() - _along(zero, x, axis)) * _along(scale, x, axis)


def _quantise_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.detach().amin().clamp(max=0), x.detach().amax().clamp(min=0)
    scale = torch.where(high > low, (high - low) / 255, 1)
    zero = (-low / scale).round()
    return _rounded(x / scale, -zero, 255 - zero) + zero, scale, zero


def _integer_convolution(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **window: Any
) -> Tensor:
    return convolution(x.float() - _along(x_zero, x, 1), w.float() - _along(w_zero, w, 0), **window)


def _integer_product(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return (a.float() - _along(a_zero, a, -2)) @ (b.float() - _along(b_zero, b, -1))


def _scaled_product(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    product = _integer_product(a, b, a_zero, b_zero) * (a_scale * b_scale)
    return product if bias is None else product + bias


def _dynamic_product(
    x: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    a, a_scale, a_zero = _quantise_dynamically(x)
    return _scaled_product(a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _quantised_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    padding: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    **how: Any,
) -> Tensor:
    weight = _dequantise(weight, weight_scale, weight_zero)
    return self_attention(_dequantise(x, x_scale, x_zero), weight, bias, padding, **how)


OPERATORS: dict[str, Callable[..., Any]] = {
    "ConvInteger": _integer_convolution,
    "DequantizeLinear": _dequantise,
    "DynamicQuantizeLinear": _quantise_dynamically,
    "MatMulInteger": _integer_product,
    "QuantizeLinear": _quantise,
    "com.microsoft.DequantizeLinear": _dequantise,
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_product,
    "com.microsoft.MatMulIntegerToFloat": _scaled_product,
    "com.microsoft.QAttention": _quantised_attention,
    "com.microsoft.QuantizeLinear": _quantise,
}
