"""A hash of what a graph computes, whatever its tensors are called and its metadata says."""

import hashlib

import onnx
from google.protobuf.message import Message

from cil_export.common.keys import key_of


def graph_digest(model: onnx.ModelProto) -> str:
    graph = model.graph
    known = {value.name: _of(value.type.tensor_type) for value in graph.input}
    for tensor in graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        known[tensor.name] = key_of(
            str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()
        )
    for node in graph.node:
        inputs = [known.get(name) for name in node.input]
        node_digest = key_of(node.domain, node.op_type, [*map(_of, node.attribute)], inputs)
        known |= {name: key_of(node_digest, place) for place, name in enumerate(node.output)}
    # A subgraph may read any tensor by name, so then all of them count.
    has_subgraph = any(a.HasField("g") for node in graph.node for a in node.attribute)
    outputs = [known[value.name] for value in graph.output]
    parts = [*map(_of, [*model.functions, *model.opset_import])]
    return key_of(known if has_subgraph else outputs, parts)


def _of(message: Message) -> str:
    return hashlib.sha256(message.SerializeToString()).hexdigest()
