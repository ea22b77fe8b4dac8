"""Finding tensors and operators in a classifier's graph."""

from collections.abc import Callable, Collection, Iterable, Iterator
from copy import copy
from graphlib import TopologicalSorter
from typing import Any

import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from saecli.models.runtime import sample

SQUASHING = ("Softmax", "LogSoftmax", "Sigmoid")
RESHAPING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
SPREADING = (*RESHAPING, "Expand")
PASSING = (*RESHAPING, "QuantizeLinear", "DequantizeLinear")
_STEPS = ("Ceil", "Floor", "Hardmax", "Round", "Sign")
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
CHOOSING = ("ArgMax", "ArgMin", "TopK")  # their last output holds places
_LOOKING_UP = ("Gather", "GatherElements", "GatherND", "ScatterND", "OneHot", "Equal")
_LAYERS = ("Gemm", "MatMul", "Conv", "Einsum")  # and every operator with one of these in its name
# After these, the best scores stay apart. Any other operator may make them equal.
UNBOUNDED = {
    *("Add", "Sub", "Mul", "Div", "Sum", "Mean", "BatchNormalization", "Softmax", "LogSoftmax"),
    *("Concat", "Constant", "Gather", "Shape", "Slice", "Transpose", *RESHAPING, *_LAYERS),
    *("AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum"),
}
_SHIFTS = ("ReduceMax",), ("ReduceLogSumExp",), ("Log", "ReduceSum", "Exp")  # the last step first
BYTES = (TensorProto.INT8, TensorProto.UINT8)
FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


def full_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {
        name: value.decode() if isinstance(value, bytes) else value
        for name, value in values.items()
    }


def opset_of(model: onnx.ModelProto) -> int:
    return next(
        (opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), 0
    )


def reads(node: onnx.NodeProto) -> set[str]:
    """With what its branches read."""
    inner = (reads(nested) for attribute in node.attribute for nested in attribute.g.node)
    return set(filter(None, node.input)).union(*inner)


def values_read(node: onnx.NodeProto) -> set[str]:
    return set() if node.op_type in ("Shape", "Size") else reads(node)


def producers_of(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    return {name: node for node in graph.node for name in node.output}


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Old graphs list their weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def bodies_of(model: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    """Its graph, its functions, and the branches of both."""
    bodies: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    for body in bodies:
        yield body
        bodies += [part.g for node in body.node for part in node.attribute if part.HasField("g")]


def stored_tensors(model: onnx.ModelProto) -> dict[str, TensorProto]:
    """Wherever they are kept. The main graph's go by the names that its nodes read."""
    tensors: dict[str, TensorProto] = {}
    for place, body in enumerate(bodies_of(model)):
        own = {tensor.name: tensor for tensor in getattr(body, "initializer", [])}
        for node in body.node:
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    suffix = "" if node.op_type == "Constant" else f"/{attribute.name}"
                    own[node.output[0] + suffix] = attribute.t
        for name, tensor in own.items():
            is_local = name in tensors or isinstance(body, onnx.FunctionProto)
            tensors[f"{body.name}/{place}/{name}" if is_local else name] = tensor
    return tensors


def sort_nodes(graph: onnx.GraphProto) -> None:
    """In place. onnxruntime takes nodes in any order, and its own tools leave them unsorted."""
    places = {name: place for place, node in enumerate(graph.node) for name in node.output}
    needs = {
        place: sorted(places[name] for name in reads(node) if name in places)
        for place, node in enumerate(graph.node)
    }
    if any(needed > place for place in needs for needed in needs[place]):
        replace_nodes(graph, [graph.node[n] for n in TopologicalSorter(needs).static_order()])


def replace_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """`nodes` may be the graph's own."""
    copies = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(copies.node)


def inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """What the functions stored keeps the name that `stored_tensors` gave it."""
    if not model.functions:
        return model
    stored = stored_tensors(model)
    for name, tensor in stored.items():
        tensor.name = name
    model = onnx.inliner.inline_local_functions(model)
    moved = set()
    for node in model.graph.node:
        name = node.attribute[0].t.name if node.op_type == "Constant" else ""
        if name in stored and name != node.output[0]:
            node.CopyFrom(helper.make_node("Identity", [name], list(node.output)))
            moved.add(name)
    model.graph.initializer.extend(stored[name] for name in sorted(moved))
    sort_nodes(model.graph)
    return model


def drop_unused(graph: onnx.GraphProto) -> None:
    """In place. onnxruntime warns of what no output needs."""
    outputs = [value.name for value in graph.output]
    replace_nodes(graph, needed_for(graph, outputs))
    used = set(outputs).union(producers_of(graph), *map(reads, graph.node))
    for entries in (graph.initializer, graph.input, graph.value_info):
        for place in reversed(range(len(entries))):
            if entries[place].name not in used:
                del entries[place]


def source_of(graph: onnx.GraphProto, name: str, operators: Collection[str]) -> str:
    """The tensor that reaches `name` through only these operators."""
    producers = producers_of(graph)
    while name in producers and producers[name].op_type in operators:
        name = producers[name].input[0]
    return name


def find_logits(graph: onnx.GraphProto, output: str) -> tuple[str, str | None]:
    """The tensor before a final softmax or sigmoid, and which of them it was.

    Where that is part of a larger operator, only an unfused graph has such a tensor to give.
    """
    node = producers_of(graph).get(source_of(graph, output, PASSING), onnx.NodeProto())
    if node.op_type in SQUASHING:
        is_relative = node.op_type != "Sigmoid"
        return unshifted(graph, node.input[0]) if is_relative else node.input[0], node.op_type
    return output, _ending(node) if _ending(node) in SQUASHING else None


def unshifted(graph: onnx.GraphProto, logits: str) -> str:
    """Before their largest or their log-sum-exp was subtracted, which leaves the top one flat."""
    producers = producers_of(graph)
    node = producers.get(logits, onnx.NodeProto())
    if node.op_type != "Sub":
        return logits
    shift = source_of(graph, node.input[1], SPREADING)
    steps: list[str] = []
    while shift != node.input[0] and shift in producers and len(steps) < 3:
        steps.append(producers[shift].op_type)
        shift = source_of(graph, (producers[shift].input or [""])[0], RESHAPING)
    is_shift = shift == node.input[0] and tuple(steps) in _SHIFTS
    return unshifted(graph, shift) if is_shift else logits


def _ending(node: onnx.NodeProto) -> str:
    """The plain operator that a fused or quantised one ends in."""
    return attributes_of(node).get("activation", node.op_type.removeprefix("QLinear"))


def is_layer(node: onnx.NodeProto) -> bool:
    return any(layer in node.op_type for layer in _LAYERS)


def reads_shares(graph: onnx.GraphProto, layer: onnx.NodeProto) -> bool:
    return find_logits(graph, layer.input[0])[1] == "Softmax"


def find_last_layer(graph: onnx.GraphProto, image: str, logits: str) -> onnx.NodeProto | None:
    """The last that has weights."""
    varying = from_image(graph, image)
    for node in reversed(needed_for(graph, [logits])):
        if is_layer(node) and len(node.input) > 1 and len(varying & {*node.input[:2]}) == 1:
            return node
    return None


def operators_after_last_layer(graph: onnx.GraphProto, output: str) -> set[str]:
    """With a softmax just before it, whose shares that layer may only be summing."""
    wanted, operators = {output}, set()
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            wanted.update(() if is_layer(node) else node.input)
            operators.add(_ending(node))
            if is_layer(node) and reads_shares(graph, node):
                operators.add("Softmax")
    return operators


def find_features(graph: onnx.GraphProto, image: str, logits: str) -> str | None:
    layer = find_last_layer(graph, image, logits)
    if layer is None:
        return None
    (features,) = from_image(graph, image).intersection(layer.input[:2])
    return source_of(graph, features, ["DynamicQuantizeLinear"])


def find_stages(model: onnx.ModelProto) -> list[str]:
    """The last map that a convolution reads at each resolution, largest first."""
    # The first convolution reads the image, and others may read a squeezed vector.
    maps = [node.input[0] for node in model.graph.node if node.op_type == "Conv"][1:]
    sizes = [tensor.shape[2:] for tensor in sample(model, maps)] if maps else []
    last = {size: name for name, size in zip(maps, sizes, strict=True) if set(size) - {1}}
    return list(last.values())


def needed_for(
    graph: onnx.GraphProto,
    outputs: Iterable[str],
    inputs_of: Callable[[onnx.NodeProto], set[str]] = reads,
) -> list[onnx.NodeProto]:
    wanted, nodes = set(outputs), []
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            wanted.update(inputs_of(node))
            nodes.append(node)
    return nodes[::-1]


def from_image(graph: onnx.GraphProto, *images: str) -> set[str]:
    """The tensors that depend on the image's values, not merely on its shape."""
    varying = set(images)
    for node in graph.node:
        if varying & values_read(node):
            varying.update(filter(None, node.output))
    return varying


def training_operators(model: onnx.ModelProto, image: str, output: str) -> set[str]:
    """Those that `output` depends on, and that draw at random or normalise by the batch."""
    model = inline_functions(copy(model))
    graph, stored = model.graph, stored_tensors(model)
    # BiT and NFNet standardise their weights by a BatchNorm that never sees an image.
    on_weights = producers_of(graph).keys() - from_image(graph, image)

    def is_off(name: str) -> bool:
        tensor = stored.get(source_of(graph, name, PASSING))
        if tensor is None or tensor.external_data:
            return False
        return not numpy_helper.to_array(tensor).any()

    found, nodes = set(), needed_for(graph, [output], values_read)
    for node in nodes:
        attributes = attributes_of(node)
        if node.op_type == "If" and is_off(node.input[0]):
            del attributes["then_branch"]
        for branch in attributes.values():
            nodes += branch.node if isinstance(branch, onnx.GraphProto) else []
        if node.op_type == "BatchNormalization" and node.output[0] not in on_weights:
            is_training = any(node.output[1:]) or attributes.get("training_mode")
        elif node.op_type == "Dropout":  # its further inputs are its ratio and its mode
            is_training = any(node.input[2:]) and not any(map(is_off, node.input[1:]))
        else:
            is_training = node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
        if is_training:
            found.add(node.op_type)
    return found


def gradient_breakers(graph: onnx.GraphProto, image: str, logits: str) -> set[str]:
    """Operators that give the right outputs and no useful gradient.

    A comparison may mask the image's own values, and a chosen place may be looked up. Either is
    only in the way when it is used as a number.
    """
    varying, breakers = from_image(graph, image), set()
    # By tensor, the comparison or choice that alone ties it to the image.
    steps: dict[str, str] = {}
    for node in needed_for(graph, [logits]):
        if not varying.intersection(node.output):
            continue
        inputs = [name for name in node.input if name in varying]
        input_steps = [steps[name] for name in inputs if name in steps]
        if node.op_type in _LOOKING_UP and input_steps and set(input_steps) <= set(CHOOSING):
            continue
        if input_steps and len(input_steps) == len(inputs):
            steps |= dict.fromkeys(node.output, input_steps[0])
        elif node.op_type in (*_COMPARISONS, *CHOOSING):
            steps[node.output[-1]] = node.op_type
        elif node.op_type in _STEPS or any(map(_makes_whole, node.attribute)):
            breakers.add(node.op_type)
        elif node.op_type not in ("Mul", "Where"):
            breakers.update(input_steps)
    return breakers | ({steps[logits]} if logits in steps else set())


def _makes_whole(attribute: onnx.AttributeProto) -> bool:
    """A cast to bool makes a mask, and the gradient passes beside it."""
    return attribute.name == "to" and attribute.i not in (*FLOATS, TensorProto.BOOL)


def dimensions(value: onnx.ValueInfoProto) -> list[int | None]:
    return [
        dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim
    ]
