"""Rewrites a classifier's graph into plain float32 operations that end in logits."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from saecli.models.quantisation import remove_quantisation
from saecli.models.runtime import CPU, session_options
from saecli.models.signature import dimensions

_SQUASHING = ("Softmax", "LogSoftmax", "Sigmoid")
_PASSING = (
    *("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    *("QuantizeLinear", "DequantizeLinear"),
)
_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


def flatten_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def find_logits(graph: onnx.GraphProto, output: str) -> tuple[str, str | None]:
    """The tensor before a final softmax or sigmoid, and which of them it was."""
    producers = {name: node for node in graph.node for name in node.output}
    name = output
    while (node := producers.get(name)) and node.op_type in _PASSING:
        name = node.input[0]
    return (node.input[0], node.op_type) if node and node.op_type in _SQUASHING else (output, None)


def find_features(graph: onnx.GraphProto, image: str, logits: str) -> str | None:
    """The input of the last layer with weights."""
    varying = from_image(graph, image)
    for node in reversed(needed_for(graph, [logits])):
        inputs = [name for name in node.input[:2] if name in varying]
        if node.op_type in ("Gemm", "MatMul", "Conv") and len(inputs) == 1:
            return inputs[0]
    return None


def find_middle(model: onnx.ModelProto) -> str | None:
    """The last map that a convolution reads at the middle resolution: a ResNet's second stage."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    shapes = {value.name: dimensions(value) for value in (*graph.value_info, *graph.output)}
    _, *maps = [node.input[0] for node in graph.node if node.op_type == "Conv"] or [""]
    # The first convolution reads the image, and others may read a squeezed vector.
    last = {tuple(shapes[name][2:]): name for name in maps if set(shapes.get(name, ())[2:]) - {1}}
    return list(last.values())[(len(last) - 1) // 2] if last else None


def needed_for(graph: onnx.GraphProto, outputs: Iterable[str]) -> list[onnx.NodeProto]:
    wanted, nodes = set(outputs), []
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            wanted.update(filter(None, node.input))
            nodes.append(node)
    return nodes[::-1]


def from_image(graph: onnx.GraphProto, image: str) -> set[str]:
    """The tensors that depend on the image's values, not merely on its shape."""
    varying = {image}
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and varying.intersection(node.input):
            varying.update(filter(None, node.output))
    return varying


def simplify(
    model: onnx.ModelProto, image: str, shape: tuple[int, ...], outputs: list[str]
) -> onnx.ModelProto:
    """With the input shape fixed, all shape arithmetic folds away, and with it host round trips."""
    nodes, initializers = [], list(model.graph.initializer)
    for node in needed_for(model.graph, outputs):
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            node.attribute[0].t.name = node.output[0]
            initializers.append(node.attribute[0].t)
        else:
            nodes.append(node)
    constants = {tensor.name: _as_float32(tensor) for tensor in initializers}
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.name == "to" and attribute.i in _OTHER_FLOATS:
            attribute.i = TensorProto.FLOAT
        elif attribute.HasField("t"):
            attribute.t.CopyFrom(numpy_helper.from_array(_as_float32(attribute.t)))
    nodes = remove_quantisation(nodes, constants)

    graph = helper.make_graph(
        nodes,
        "surrogate",
        [helper.make_tensor_value_info(image, TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    ir_version = max(4, model.ir_version)  # before 4, weights had to be inputs too
    return _fold_constants(
        helper.make_model(graph, opset_imports=model.opset_import, ir_version=ir_version)
    )


def _as_float32(tensor: TensorProto) -> np.ndarray:
    value = numpy_helper.to_array(tensor)
    return value.astype(np.float32) if tensor.data_type in _OTHER_FLOATS else value


def _fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    options = session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(path := Path(folder) / "folded.onnx")
        onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=[CPU], enable_fallback=0
        )
        folded = onnx.load(path)
    standard = [entry for entry in folded.opset_import if entry.domain in ("", "ai.onnx")]
    folded.ClearField("opset_import")
    folded.opset_import.extend(standard)
    for node in folded.graph.node:
        # onnx2pytorch fails on this attribute even when it is 0.
        for attribute in [a for a in node.attribute if a.name == "training_mode" and not a.i]:
            node.attribute.remove(attribute)
    return folded
