"""Operators on each element, and reductions."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import Tensor

from saecli.models.operators.refusal import Unsupported

# Other floats have become float32 by the time that a graph is run.
_TYPES: dict[int, torch.dtype] = {
    TensorProto.BOOL: torch.bool,
    TensorProto.FLOAT: torch.float32,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.UINT16: torch.uint16,
}


def element_type(code: int) -> torch.dtype:
    if code not in _TYPES:
        raise Unsupported(f"tensors of type {TensorProto.DataType.Name(code)}")
    return _TYPES[code]


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(
        x: Tensor, axes: list[int] | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not axes and noop_with_empty_axes:
            return x
        if not x.numel():
            raise Unsupported("an empty tensor")
        return function(x, tuple(axes or range(x.ndim)), bool(keepdims))

    return run


def _softmax(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axis: int | None = None, *, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return run


def _of_positives(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Elsewhere its slope is NaN, which would spoil all other gradients of the same pixels."""
    return lambda x: function(x.where(x > 0, x.detach()))


def _unsaturated(
    squash: Callable[[Tensor, int], Tensor], is_relative: bool
) -> Callable[..., Tensor]:
    """With the gradient of its logits, so that a confident member of an ensemble still shows."""

    def run(x: Tensor, axis: int) -> Tensor:
        logits = x.nan_to_num(neginf=0)
        logits = logits - logits.mean(axis, keepdim=True) if is_relative else logits
        return squash(x.detach(), axis) + (logits - logits.detach())

    return _softmax(run)


def _clip(x: Tensor, low: Any = None, high: Any = None, min: Any = None, max: Any = None) -> Tensor:
    """The bounds were attributes until opset 11."""
    low, high = min if low is None else low, max if high is None else high
    low, high = (bound[0] if isinstance(bound, list) else bound for bound in (low, high))
    return x if low is None and high is None else x.clamp(low, high)


def _cast(x: Tensor, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(element_type(to))


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc")


def _dropout(x: Tensor, ratio: float = 0.5, training_mode: bool = False, seed: int = 0) -> Tensor:
    if training_mode and ratio:
        raise Unsupported("training_mode")
    return x


def _cumulative_sum(x: Tensor, axis: Any, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = axis[0] if isinstance(axis, list) else axis
    total = x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)
    return total - x if exclusive else total


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: function(a, b)


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": torch.abs,
    "Atan": torch.atan,
    "Cos": torch.cos,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "IsNaN": torch.isnan,
    "Log": _of_positives(torch.log),
    "Mish": F.mish,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Sin": torch.sin,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Sqrt": _of_positives(torch.sqrt),
    "Tanh": torch.tanh,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": operator.add,
    "And": torch.logical_and,
    "Div": _divide,
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "MatMul": operator.matmul,
    "Mul": operator.mul,
    "Or": torch.logical_or,
    "Pow": operator.pow,
    "PRelu": lambda x, slope: torch.where(x < 0, slope * x, x),
    "Sub": operator.sub,
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceL1": lambda x, *how: x.abs().sum(*how),
    "ReduceL2": lambda x, *how: torch.linalg.vector_norm(x, 2, *how),
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceMax": torch.amax,
    "ReduceMean": torch.mean,
    "ReduceMin": torch.amin,
    "ReduceSum": torch.sum,
    "ReduceSumSquare": lambda x, *how: x.square().sum(*how),
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _unary(function) for name, function in _UNARY.items()},
    **{name: _binary(function) for name, function in _BINARY.items()},
    **{name: _reduction(function) for name, function in _REDUCTIONS.items()},
    "Affine": lambda x, alpha=1.0, beta=0.0: alpha * x + beta,
    "Cast": _cast,
    "CastLike": lambda x, like, saturate=1: x.to(like.dtype),
    "Celu": lambda x, alpha=1.0: F.celu(x, alpha),
    "Clip": _clip,
    "CumSum": _cumulative_sum,
    "Dropout": _dropout,
    "Einsum": lambda *inputs, equation: torch.einsum(equation, *inputs),
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Gelu": lambda x, approximate="none": F.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "LogSoftmax": _softmax(torch.log_softmax),
    "Max": lambda *inputs: reduce(torch.maximum, inputs),
    "Mean": lambda *inputs: reduce(operator.add, inputs) / len(inputs),
    "Min": lambda *inputs: reduce(torch.minimum, inputs),
    "Mod": lambda a, b, fmod=0: a.fmod(b) if fmod else a % b,
    "ParametricSoftplus": lambda x, alpha, beta: alpha * F.softplus(beta * x),
    "Scale": lambda x, scale=1.0: scale * x,
    "ScaledTanh": lambda x, alpha, beta: alpha * (beta * x).tanh(),
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: gamma * F.elu(x, alpha),
    "Softmax": _softmax(torch.softmax),
    "saecli.Softmax": _unsaturated(torch.softmax, is_relative=True),
    "saecli.Sigmoid": _unsaturated(lambda x, axis: x.sigmoid(), is_relative=False),
    "Sum": lambda *inputs: reduce(operator.add, inputs),
    "Swish": lambda x, alpha=1.0: x * (alpha * x).sigmoid(),
    "ThresholdedRelu": lambda x, alpha=1.0: F.threshold(x, alpha, 0),
    "Where": lambda condition, a, b: torch.where(condition, a, b),
}
