"""Giving an ONNX classifier outputs for more classes."""

import ast
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from cil_export.common.errors import InputError
from cil_export.common.metadata import properties_of
from saecli.common.names import name_key, names_with
from saecli.data.label_files import parse_labels
from saecli.models import graph_search as search
from saecli.models.classifier import OnnxClassifier, agree
from saecli.models.graph_cleanup import normalise
from saecli.models.owner_config import NAME_KEYS
from saecli.models.runtime import CPU, open_session
from saecli.models.weights import restamped, store, trainable_weights, with_new_weights

# What may stand between a stored weight and its layer. A cosine head divides it by its norm.
_ON_WEIGHTS = ("Identity", "Cast", "Transpose", "Div", "Mul", "LpNormalization")


class LastLayer(NamedTuple):
    """A head with several proxies for each class has as many rows for each, side by side."""

    weight: str
    bias: str | None
    class_axis: int  # of the stored weight
    features: str


def last_layer(model: OnnxClassifier) -> LastLayer:
    """If the file keeps a weight for each task, this names the newest. Growing joins them."""
    return _find_layer(model)[1]


def with_more_classes(model: OnnxClassifier, names: Sequence[str]) -> onnx.ModelProto:
    """The file's own graph, with these classes last. Each begins as the mean of the old ones."""
    output, layer, parts = _find_layer(model)
    proto = search.inline_functions(with_new_weights(model, {}))
    if not names:
        return proto
    graph, stored = proto.graph, search.stored_tensors(proto)
    if len(parts) > 1:
        arrays = [numpy_helper.to_array(stored[name]) for name in parts]
        store(stored[layer.weight], np.concatenate(arrays, layer.class_axis))
        joining = next(node for node in graph.node if list(node.input) == parts)
        joining.CopyFrom(helper.make_node("Identity", [layer.weight], list(joining.output)))
    growth = _Growth(model.width or 0, [*stored[layer.weight].dims], layer.class_axis, names)
    varying = search.from_image(graph, model.signature.input)
    outputs = [output, *_twins(graph, model.signature.input, output)]
    after = search.from_image(graph, *outputs)
    head = [node for node in graph.node if after.intersection(node.output)]
    if sum(map(search.is_layer, head)) > len(outputs):
        raise _refusal(model, "another layer reads its scores")
    constants = {name for node in head for name in node.input} - varying
    on_weights = search.needed_for(graph, constants, search.values_read)
    operators = [node.op_type for node in head]
    head += on_weights

    for name in stored.keys() & {name for node in head for name in node.input}:
        growth.tensor(stored[name])
    for node in head:
        if node.domain == "ai.onnx.ml":  # ZipMap, LabelEncoder and their kin
            growth.label_lists(node)
        elif node.op_type == "Gather" and node.input[0] in stored and node.input[1] in after:
            growth.class_ids(stored[node.input[0]])
    reshaping = [node for node in head if node.op_type in ("Reshape", "Expand")]
    _rewrite_shapes(model, graph, reshaping, growth)
    best = [name for node in head if node.op_type == "TopK" for name in node.output]
    after -= search.from_image(graph, *best)  # there are k of them, whatever the classes
    _declare_shapes(proto, after, {name for node in on_weights for name in node.output}, growth)
    _extend_metadata(model, proto, growth)
    _verify(model, proto, len(names), operators)
    return proto


def _twins(graph: onnx.GraphProto, image: str, output: str) -> list[str]:
    """The outputs of the layers whose scores are added to these, as in a distilled DeiT."""
    after = search.from_image(graph, output)
    others = search.from_image(graph, image) - after
    sums = [node for node in graph.node if node.op_type in ("Add", "Sum", "Mean")]
    added = [name for node in sums if after.intersection(node.input) for name in node.input]
    layers = [search.find_last_layer(graph, image, name) for name in added if name in others]
    return [layer.output[0] for layer in layers if layer]


def _refusal(model: OnnxClassifier, cause: str) -> InputError:
    return InputError(
        f"{model.path} can't be given more classes: {cause}. Export it with a linear, 1×1 "
        "convolution or cosine head that gives one score for each class."
    )


def _find_layer(model: OnnxClassifier) -> tuple[str, LastLayer, list[str]]:
    """With the tensor that it gives, and the stored parts of its weight."""
    weights = trainable_weights(model)
    if model.gives_labels or model.head.problem_type == "binary":
        raise _refusal(model, "it gives only one number for each image")
    graph = normalise(model.file.with_weights()).graph
    node = search.find_last_layer(graph, model.signature.input, model.signature.output)
    if node is None or node.op_type == "ConvTranspose" or node.domain.endswith("nchwc"):
        raise _refusal(model, "its last layer is no plain Gemm, MatMul or Conv")
    is_transposed = search.attributes_of(node).get("transB")
    weight, axis = node.input[1], 0 if node.op_type == "Conv" or is_transposed else 1
    producers = search.producers_of(graph)
    while weight in producers and producers[weight].op_type in _ON_WEIGHTS:
        step = producers[weight]
        if step.op_type == "Transpose":
            axis = search.attributes_of(step).get("perm", [1, 0])[axis]
        weight = step.input[0]
    is_joined = weight in producers and producers[weight].op_type == "Concat"
    parts = list(producers[weight].input) if is_joined else [weight]
    if any(name not in weights or weights[name].ndim < 2 for name in parts):
        raise _refusal(model, f"its last {node.op_type} has no stored weight")
    rows = sum(weights[name].shape[axis] for name in parts)
    if rows % (model.width or 1):
        raise _refusal(model, f"its last layer has {rows} outputs for {model.width} classes")

    adding = [n for n in graph.node if n.op_type == "Add" and node.output[0] in n.input]
    added = [*node.input[2:3], *(name for step in adding for name in step.input)]
    sources = [search.source_of(graph, name, search.PASSING) for name in added]
    biases = [name for name in sources if name in weights and weights[name].size == rows]
    output = node.output[0].partition("/unfused/")[0]
    return output, LastLayer(parts[-1], biases[0] if biases else None, axis, node.input[0]), parts


class _Growth(NamedTuple):
    classes: int
    weight_shape: list[int]
    class_axis: int
    names: Sequence[str]

    def axis(self, shape: Sequence[int | None]) -> int | None:
        """The one that runs over the classes. The first is tried last, since it may be a batch."""
        sizes = self.classes, self.weight_shape[self.class_axis]
        axes = [axis for axis, size in enumerate(shape) if size in sizes]
        return min(axes, key=lambda axis: (axis == 0, axis), default=None)

    def size(self, old: int) -> int:
        return old // self.classes * (self.classes + len(self.names))

    def constant_axis(self, shape: Sequence[int]) -> int | None:
        return self.class_axis if list(shape) == self.weight_shape else self.axis(shape)

    def tensor(self, tensor: TensorProto) -> None:
        axis = self.constant_axis(tensor.dims)
        if axis is None:
            return
        old = numpy_helper.to_array(tensor)
        if tensor.data_type == TensorProto.STRING:
            store(tensor, np.append(old, self.names))
        elif tensor.data_type in search.FLOATS:
            blocks = np.split(old.astype(np.float64), self.classes, axis)
            mean = np.ma.masked_invalid(blocks).mean(0).filled(0)  # −∞ masks a class
            store(tensor, np.concatenate(blocks + [mean] * len(self.names), axis))

    def label_lists(self, node: onnx.NodeProto) -> None:
        for attribute in node.attribute:
            if len(attribute.strings) == self.classes:
                attribute.strings.extend(name.encode() for name in self.names)
            if len(attribute.ints) == self.classes:
                attribute.ints.extend(self._next_ids(attribute.ints, node.op_type))

    def class_ids(self, table: TensorProto) -> None:
        ids = numpy_helper.to_array(table)
        if ids.dtype.kind in "iub" and ids.shape == (self.classes,):
            store(table, np.append(ids, self._next_ids(ids.astype(int).tolist(), "Gather")))

    def _next_ids(self, ids: Sequence[int], operator: str) -> range:
        if sorted(ids) != [*range(min(ids), min(ids) + self.classes)]:
            raise InputError(
                f"The model's {operator} gives each class an id of your own, and saecli can't know "
                "the new ones. Export the model without that step."
            )
        return range(max(ids) + 1, max(ids) + 1 + len(self.names))

    def label_text(self, text: str, origin: object) -> str:
        """In its own notation if that can hold the new names, and otherwise as JSON."""
        if text.strip().isdecimal():
            return str(self.size(self.classes)) if int(text) == self.classes else text
        old = parse_labels(text, origin)
        names = names_with(old, self.classes, self.names)
        if text.startswith(("{0:", "['")):
            listed = dict(enumerate(names)) if ast.literal_eval(text) != [*old] else [*names]
            return repr(listed)
        if text.startswith('{"0"'):
            return json.dumps(dict(enumerate(names)))
        for separator in ("\n", ", ", ",", ";"):
            is_free = not any(separator.strip(" ") in name for name in names)
            if separator.join(old) == text.strip() and is_free:
                return separator.join(names)
        return json.dumps(names)


def _rewrite_shapes(
    model: OnnxClassifier, graph: onnx.GraphProto, nodes: list[onnx.NodeProto], growth: _Growth
) -> None:
    """Each gets a constant of its own, since its old shape may be computed or shared."""
    plain = search.inline_functions(model.file.with_weights()).graph
    known = search.producers_of(plain)
    varying = search.from_image(plain, model.signature.input)
    nodes = [node for node in nodes if node.output[0] in known]
    names = [node.output[0] for node in nodes]
    batch = model.prepare(model.test_cards()[:1])
    for node, sample in zip(nodes, model.run(batch, names), strict=True):
        shape = list(sample.shape)
        axis = growth.axis(shape) if node.output[0] in varying else growth.constant_axis(shape)
        if axis is None:
            continue
        shape[axis] = growth.size(shape[axis])
        if axis > 0 and node.output[0] in varying:
            shape[0] = -1 if node.op_type == "Reshape" else 1  # any batch
        node.input[1] = f"{node.output[0]}/shape{shape}"
        value = numpy_helper.from_array(np.array(shape, np.int64))
        graph.node.append(helper.make_node("Constant", [], node.input[1:], value=value))
    search.sort_nodes(graph)
    search.drop_unused(graph)


def _declare_shapes(
    proto: onnx.ModelProto, in_head: set[str], on_weights: set[str], growth: _Growth
) -> None:
    graph, stored = proto.graph, search.stored_tensors(proto)
    for value in (*graph.input, *graph.value_info, *graph.output):
        dims = value.type.tensor_type.shape.dim
        axis = growth.axis(search.dimensions(value))
        if value.name in stored:
            for dim, size in zip(dims, stored[value.name].dims, strict=False):
                dim.dim_value = size
        elif value.name in on_weights:
            value.type.tensor_type.ClearField("shape")  # onnxruntime infers it
        elif value.name in in_head and axis is not None and (axis > 0 or len(dims) == 1):
            dims[axis].dim_value = growth.size(dims[axis].dim_value)


def _extend_metadata(model: OnnxClassifier, proto: onnx.ModelProto, growth: _Growth) -> None:
    properties = properties_of(proto)
    for key, text in properties.items():
        if name_key(key) in (*NAME_KEYS, "numclasses"):
            properties[key] = growth.label_text(text, f"The {key!r} in {model.path}'s metadata")
    if model.metadata:
        added = set(map(name_key, growth.names))
        later = [name for name in model.metadata.future_names if name_key(name) not in added]
        changes = {
            "class_names": (*model.metadata.class_names, *growth.names),
            "future_names": tuple(later),
            "task": model.metadata.task + 1,
        }
        properties |= model.metadata.model_copy(update=changes).to_properties()
    helper.set_model_props(proto, properties)
    restamped(proto)


def _verify(model: OnnxClassifier, proto: onnx.ModelProto, added: int, head: list[str]) -> None:
    """onnxruntime must give the old classes' scores unchanged, and a finite one for each new."""
    cards = model.test_cards()
    before = model.outputs(cards).astype(np.float64)
    cause = f"its head ({', '.join(head)}) doesn't keep its old scores when its last layer grows"
    with TemporaryDirectory() as folder:
        path = Path(folder) / model.path.name
        path.write_bytes(proto.SerializeToString())
        try:
            open_session(path, CPU)  # with the wrapping of its outputs
            grown = OnnxClassifier(replace(model.spec, path=path, io=model.io), CPU, model.size)
            after = grown.outputs(cards, model.preprocessing).astype(np.float64)
        except InputError as error:
            raise _refusal(model, cause) from error
    old, new = np.split(after, [before.shape[1]], 1)
    if model.head.squashed_by == "Softmax":
        old = old / old.sum(1, keepdims=True)
    elif model.head.squashed_by == "LogSoftmax":
        old = old - np.logaddexp.reduce(old, 1, keepdims=True)
    is_whole = new.shape[1] == added and np.isfinite(new).all()
    if not (is_whole and agree(before, old, 1e-2 if model.file.is_lossy else 1e-4)):
        raise _refusal(model, cause)
