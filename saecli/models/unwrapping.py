"""Making a graph's ends plain: an input of four axes, and outputs that are tensors of numbers."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from saecli.models import graph_search as search


class Wrapping(NamedTuple):
    """What was taken off."""

    labels: tuple[str, ...] | None = None  # the class names that it held
    scores: str | None = None  # the output that was a map from each class to its score


def unwrap(graph: onnx.GraphProto) -> Wrapping | None:
    """In place. None if the graph was plain already."""
    wrapping = _unwrap_outputs(graph)
    if _complete_input(graph):
        return wrapping or Wrapping()
    return wrapping


def _complete_input(graph: onnx.GraphProto) -> bool:
    """An input may leave out its batch, or its one channel."""
    inputs = search.fed_inputs(graph)
    dims = search.dimensions(inputs[0]) if len(inputs) == 1 else []
    if len(dims) != 3:
        return False
    axis = 0 if dims[0] == 3 or dims[2] in (1, 3) else 1
    image, inner = inputs[0], inputs[0].name
    image.name = f"{inner} (with a {('batch', 'channel')[axis]} axis)"
    image.type.tensor_type.shape.dim.insert(axis, onnx.TensorShapeProto.Dimension(dim_value=1))
    # Unlike Squeeze, Gather is written the same way in every opset.
    zero = helper.make_tensor(f"{inner}/first", TensorProto.INT64, [], [0])
    constant = helper.make_node("Constant", [], [zero.name], value=zero)
    gather = helper.make_node("Gather", [image.name, zero.name], [inner], axis=axis)
    search.replace_nodes(graph, [constant, gather, *graph.node])
    return True


def _unwrap_outputs(graph: onnx.GraphProto) -> Wrapping | None:
    producers, wrapping = search.producers_of(graph), Wrapping()
    tensors: dict[str, str] = {}  # by the name that each output goes by
    for value in graph.output:
        node = producers.get(search.source_of(graph, value.name, ["Identity"]), onnx.NodeProto())
        attributes = search.attributes_of(node)
        is_text = value.type.tensor_type.elem_type == TensorProto.STRING
        if node.op_type == "ZipMap":
            numbers = attributes.get("classlabels_int64s")
            tensors[value.name] = _by_class_number(graph, node.input[0], numbers)
            if not wrapping.scores:
                wrapping = Wrapping(_text(attributes.get("classlabels_strings")), value.name)
        elif node.op_type in ("LabelEncoder", "CategoryMapper") and is_text:
            tensors[value.name] = node.input[0]
            keys = attributes.get("keys_int64s") or attributes.get("cats_int64s") or []
            texts = _text(attributes.get("values_strings") or attributes.get("cats_strings")) or ()
            if sorted(keys) == list(range(len(texts))) and not wrapping.scores:
                wrapping = Wrapping(tuple(texts[place] for place in np.argsort(keys)))
        elif node.op_type in ("SequenceConstruct", "Optional"):
            names = [value.name] if len(node.input) == 1 else node.input
            tensors.update(zip(names, node.input, strict=True))
        else:
            tensors[value.name] = value.name
    if list(tensors.items()) == [(value.name, value.name) for value in graph.output]:
        return None
    nodes = search.needed_for(graph, tensors.values())
    for name, tensor in tensors.items():
        if name != tensor:
            nodes.append(helper.make_node("Identity", [tensor], [name]))
    search.replace_nodes(graph, nodes)
    graph.ClearField("value_info")
    graph.ClearField("output")
    graph.output.extend(map(helper.make_empty_tensor_value_info, tensors))
    return wrapping


def _text(values: list[bytes] | None) -> tuple[str, ...] | None:
    return tuple(value.decode() for value in values) if values else None


def _by_class_number(graph: onnx.GraphProto, scores: str, numbers: list[int] | None) -> str:
    if not numbers or numbers == sorted(numbers):
        return scores
    graph.initializer.append(numpy_helper.from_array(np.argsort(numbers), f"{scores}/order"))
    graph.node.append(
        helper.make_node("Gather", [scores, f"{scores}/order"], [f"{scores}/sorted"], axis=-1)
    )
    return f"{scores}/sorted"
