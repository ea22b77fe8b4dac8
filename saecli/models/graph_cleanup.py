"""Rewrites a classifier's graph into plain float32 operations that end in logits."""

from collections.abc import Collection, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from cil_export.common.files import require_temporary_room
from saecli.models.graph_search import (
    BYTES,
    FLOATS,
    attributes_of,
    from_image,
    inline_functions,
    needed_for,
    replace_nodes,
)
from saecli.models.interpreter import unsupported
from saecli.models.runtime import folding_session, sample
from saecli.models.unfusing import unfuse

_REARRANGING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "MaxPool")


def normalise(model: onnx.ModelProto) -> onnx.ModelProto:
    """One sorted graph, in which each layer and the logits can be found."""
    model = inline_functions(model)
    unfuse(model)
    _drop_idle_casts(model.graph)
    return model


def _drop_idle_casts(graph: onnx.GraphProto) -> None:
    """torch's exporter casts each quantised tensor to the type that it already has."""
    quantised: set[str] = set()
    for node in graph.node:
        is_quantised = quantised.intersection(node.input[:1])
        if is_quantised and node.op_type == "Cast" and attributes_of(node)["to"] in BYTES:
            node.CopyFrom(helper.make_node("Identity", list(node.input), list(node.output)))
        if node.op_type == "QuantizeLinear" or (is_quantised and node.op_type in _REARRANGING):
            quantised.add(node.output[0])


def simplify(
    model: onnx.ModelProto,
    image: str,
    shape: tuple[int, ...],
    outputs: list[str],
    given: Collection[str] = (),
) -> onnx.ModelProto:
    """With the input shape fixed, all shape arithmetic folds away, and with it host round trips.

    The `given` weights become inputs, so that nothing is folded into them.
    """
    nodes, constants = [], {tensor.name: tensor for tensor in model.graph.initializer}
    for node in _without_nan_guards(needed_for(model.graph, outputs)):
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype", "output_dtype") and attribute.i in FLOATS:
                attribute.i = TensorProto.FLOAT
            _make_float32(attribute.t)
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            node.attribute[0].t.name = node.output[0]
            constants[node.output[0]] = node.attribute[0].t
        else:
            nodes.append(node)
    kind = next(
        value.type.tensor_type.elem_type for value in model.graph.input if value.name == image
    )
    inputs = [_input(image, kind, shape)]
    for name in given:
        tensor = constants.pop(name)
        inputs.append(_input(name, tensor.data_type, tensor.dims))
    for tensor in constants.values():
        _make_float32(tensor)
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(nodes, "surrogate", inputs, results, list(constants.values()))
    ir_version = max(4, model.ir_version)  # before 4, weights had to be inputs too
    whole = helper.make_model(graph, opset_imports=model.opset_import, ir_version=ir_version)
    folded = _fold_constants(whole)
    # ONNX defines many of its operators by simpler ones.
    defined = [("", name) for name in unsupported(folded.graph) if _has_definition(name)]
    if defined:
        typed = onnx.shape_inference.infer_shapes(folded)
        inlined = onnx.inliner.inline_selected_functions(
            typed, defined, inline_schema_functions=True
        )
        return _fold_constants(inlined)
    return folded


def _input(name: str, kind: int, shape: Sequence[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT if kind in FLOATS else kind, shape)


def _has_definition(operator: str) -> bool:
    schema: Any = onnx.defs.get_schema(operator) if onnx.defs.has(operator) else None
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def _without_nan_guards(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Exporters guard attention against wholly masked rows, at a high cost. Images have none."""
    tested = {node.output[0]: node.input[0] for node in nodes if node.op_type == "IsNaN"}
    shares = {node.output[0] for node in nodes if node.op_type == "Softmax"}
    guards = [
        node.op_type == "Where" and tested.get(node.input[0]) == node.input[2] in shares
        for node in nodes
    ]
    return [
        helper.make_node("Identity", node.input[2:], node.output) if is_guard else node
        for node, is_guard in zip(nodes, guards, strict=True)
    ]


def _make_float32(tensor: TensorProto) -> None:
    if tensor.data_type in FLOATS and tensor.data_type != TensorProto.FLOAT:
        value = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))


def _fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    require_temporary_room(model.ByteSize())
    with TemporaryDirectory() as folder:
        path = str(Path(folder) / "folded.onnx")
        folding_session(model, path)
        return _evaluate_constants(onnx.load(path))


def _evaluate_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """One run gives the shape arithmetic that onnxruntime's shape inference couldn't follow."""
    graph, outputs = model.graph, [value.name for value in model.graph.output]
    varying = from_image(graph, *(value.name for value in graph.input))
    nodes = [node for node in needed_for(graph, outputs) if varying.intersection(node.output)]
    known = {"", *varying, *(tensor.name for tensor in graph.initializer)}
    missing = sorted({name for node in nodes for name in node.input} - known)
    if missing:
        graph.initializer.extend(map(numpy_helper.from_array, sample(model, missing), missing))
    replace_nodes(graph, nodes)
    return model
