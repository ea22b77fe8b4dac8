"""Turns a QDQ graph into a float one: weights keep their rounding, activations only their range."""

import numpy as np
import onnx
from onnx import helper


def remove_quantisation(
    nodes: list[onnx.NodeProto], constants: dict[str, np.ndarray]
) -> list[onnx.NodeProto]:
    """Return the new nodes, and add the constants that they need to `constants`."""
    rewritten = []
    for node in nodes:
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            rewritten.append(node)
            continue
        source, result, scale = node.input[0], node.output[0], constants[node.input[1]]
        has_zero = len(node.input) > 2 and node.input[2]
        zero = constants[node.input[2]] if has_zero else np.zeros_like(scale, np.uint8)
        limits = np.iinfo(zero.dtype)
        quantises = node.op_type == "QuantizeLinear"
        if source in constants:
            value = constants[source]
            if scale.size > 1:
                axis = next((a.i for a in node.attribute if a.name == "axis"), 1) % value.ndim
                scale, zero = (v.reshape(-1, *[1] * (value.ndim - axis - 1)) for v in (scale, zero))
            if quantises:
                value = ((value / scale).round() + zero).clip(limits.min, limits.max)
            else:
                value = (value.astype(np.float64) - zero) * scale
            constants[result] = np.asarray(value, np.float32)
            continue

        steps = [("Sub", zero.item()), ("Mul", scale.item())]
        if quantises:
            steps = [("Div", scale.item()), ("Add", zero.item())]
            steps += [("Max", limits.min), ("Min", limits.max)]
        for operator, operand in steps:
            name = result if operator == steps[-1][0] else f"{result}/{operator}"
            constants[f"{name}/operand"] = np.array(operand, np.float32)
            rewritten.append(helper.make_node(operator, [source, f"{name}/operand"], [name]))
            source = name
    return rewritten
