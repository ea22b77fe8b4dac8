"""Splits the operators that hide a layer or its logits: quantised ones, and fused activations.

A rule's parameters are a writer, then the operator's inputs in order, and then its attributes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from saecli.models.graph_search import attributes_of, full_name, opset_of, replace_nodes

_RUNTIME = "com.microsoft"
_ACTIVATION_PARAMETERS = {
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
}


class _Writer:
    """Collects the nodes that stand for one node."""

    def __init__(self, result: str, opset: int) -> None:
        self.result, self.opset = result, opset
        self.nodes: list[onnx.NodeProto] = []

    def __call__(self, operator: str, *inputs: str, **attributes: Any) -> str:
        domain, _, name = operator.rpartition(".")
        output = f"{self.result}/unfused/{len(self.nodes)}"
        self.nodes.append(helper.make_node(name, inputs, [output], domain=domain, **attributes))
        return output

    def constant(self, value: np.ndarray) -> str:
        return self("Constant", value=numpy_helper.from_array(value))

    def dequantise(self, *value_scale_zero: str, axis: int = -1) -> str:
        # onnxruntime's own takes an axis in any opset.
        return self(f"{_RUNTIME}.DequantizeLinear", *value_scale_zero, axis=axis)

    def quantise(self, value: str, scale: str = "", zero: str = "") -> str:
        return self(f"{_RUNTIME}.QuantizeLinear", value, scale, zero) if scale else value

    def layer(self, operator: str, x: str, *more: str, channels_last: int = 0, **how: Any) -> str:
        if not channels_last:
            return self(operator, x, *more, **how)
        planes = self(operator, self("Einsum", x, equation="n...c->nc..."), *more, **how)
        return self("Einsum", planes, equation="nc...->n...c")


def unfuse(model: onnx.ModelProto) -> None:
    """In place. Every tensor keeps its name, its type and, but for rounding, its value."""
    nodes: list[onnx.NodeProto] = []
    for node in model.graph.node:
        if full_name(node) not in _RULES:
            nodes.append(node)
            continue
        write = _Writer(node.output[0], opset_of(model))
        _RULES[full_name(node)](write, *node.input, **attributes_of(node))
        write.nodes[-1].output[0] = node.output[0]
        nodes += write.nodes
    replace_nodes(model.graph, nodes)
    if _RUNTIME not in [entry.domain for entry in model.opset_import]:
        model.opset_import.append(helper.make_opsetid(_RUNTIME, 1))


def _fused_convolution(
    operator: str,
    write: _Writer,
    *inputs: str,
    activation: str = "Identity",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> None:
    maps = write(operator, *inputs[:3], **window)
    if any(inputs[3:]):
        maps = write("Add", maps, inputs[3])
    how = dict(zip(_ACTIVATION_PARAMETERS.get(activation, ()), activation_params, strict=False))
    if activation == "Clip" and write.opset >= 11:
        write("Clip", maps, *(write.constant(np.array(n, np.float32)) for n in activation_params))
    elif activation == "HardSwish":  # which older opsets lack
        write("Mul", maps, write("HardSigmoid", maps, alpha=1 / 6))
    else:
        write(activation, maps, **how)


def _fused_gemm(write: _Writer, *inputs: str, activation: str, **attributes: Any) -> None:
    names = [name for name in attributes if name.startswith("activation_")]
    how = {name.removeprefix("activation_"): attributes.pop(name) for name in names}
    write(activation, write("Gemm", *inputs, **attributes), **how)


def _quantised(operator: str, count: int, write: _Writer, *inputs: str, **attributes: Any) -> None:
    """Each of `count` operands comes with its scale and zero point. The result's come last."""
    attributes.pop("opset", None)  # QLinearSoftmax repeats the model's
    operands = [write.dequantise(*inputs[3 * n : 3 * n + 3]) for n in range(count)]
    write.quantise(write.layer(operator, *operands, **attributes), *inputs[3 * count :])


def _operands(write: _Writer, inputs: Sequence[str], bias: str, axis: int) -> list[str]:
    """A layer's input, weight and bias. `axis` is that of the weight's scales."""
    operands = [write.dequantise(*inputs[:3]), write.dequantise(*inputs[3:6], axis=axis)]
    if bias:
        scale = write("Mul", inputs[1], inputs[4])
        operands.append(write("Mul", write("Cast", bias, to=TensorProto.FLOAT), scale))
    return operands


def _quantised_convolution(write: _Writer, *inputs: str, **window: Any) -> None:
    operands = _operands(write, inputs, "".join(inputs[8:]), axis=0)
    write.quantise(write.layer("Conv", *operands, **window), *inputs[6:8])


def _quantised_gemm(write: _Writer, *inputs: str, alpha: float = 1.0, **how: int) -> None:
    operands = _operands(write, inputs, "".join(inputs[6:7]), axis=1 - how.get("transB", 0))
    write.quantise(write("Gemm", *operands, alpha=alpha, beta=alpha, **how), *inputs[7:])


def _quantised_concat(write: _Writer, scale: str, zero: str, *inputs: str, axis: int) -> None:
    parts = [write.dequantise(*inputs[n : n + 3]) for n in range(0, len(inputs), 3)]
    write.quantise(write("Concat", *parts, axis=axis), scale, zero)


def _quantised_where(write: _Writer, condition: str, *inputs: str) -> None:
    choices = write.dequantise(*inputs[:3]), write.dequantise(*inputs[3:6])
    write.quantise(write("Where", condition, *choices), *inputs[6:])


def _packed_product(write: _Writer, x: str, *packed: str, **how: int) -> None:
    """However the weights are packed, onnxruntime's answer for the identity is their matrix."""
    how.pop("accuracy_level", None)
    square = write("ConstantOfShape", write.constant(np.array([how["K"]] * 2, np.int64)))
    matrix = write(f"{_RUNTIME}.MatMulNBits", write("EyeLike", square), *packed[:4], **how)
    product = write("MatMul", x, matrix)
    if any(packed[4:]):
        write("Add", product, packed[4])


_OPERANDS = {
    **dict.fromkeys(("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"), 1),
    **dict.fromkeys(("Add", "Mul"), 2),
}
_RULES: dict[str, Callable[..., object]] = {
    "QLinearConv": _quantised_convolution,
    "QLinearMatMul": partial(_quantised, "MatMul", 2),
    **{f"{_RUNTIME}.QLinear{name}": partial(_quantised, name, n) for name, n in _OPERANDS.items()},
    f"{_RUNTIME}.FusedConv": partial(_fused_convolution, "Conv"),
    f"{_RUNTIME}.FusedGemm": _fused_gemm,
    f"{_RUNTIME}.MatMulNBits": _packed_product,
    f"{_RUNTIME}.nchwc.Conv": partial(_fused_convolution, f"{_RUNTIME}.nchwc.Conv"),
    f"{_RUNTIME}.QGemm": _quantised_gemm,
    f"{_RUNTIME}.QLinearConcat": _quantised_concat,
    f"{_RUNTIME}.QLinearConv": _quantised_convolution,
    f"{_RUNTIME}.QLinearWhere": _quantised_where,
}
