"""The weights of an ONNX graph that can be retrained, and writing new ones into it.

Every stored tensor that the scores depend on is a weight, unless its use shows that it isn't one.
"""

import math
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from cil_export.common.errors import InputError
from cil_export.common.metadata import CHECKSUM, properties_of, stamp
from saecli.models import graph_search as search
from saecli.models.classifier import OnnxClassifier
from saecli.models.graph_cleanup import normalise
from saecli.models.interpreter import parameters_of
from saecli.models.onnx_file import OnnxFile
from saecli.models.operators import NUMBERS

# The parameters of operators that no training may change.
_SETTINGS = NUMBERS | {"mean", "variance", "mask", "cos", "sin"}
# By operator, the input that must stay away from zero, as a variance must.
_POSITIVE = {"Sqrt": 0, "Log": 0, "Reciprocal": 0, "Div": 1}


def trainable_weights(model: OnnxClassifier) -> dict[str, np.ndarray]:
    """As float32, by the names that `Surrogate` and `with_new_weights` take."""
    if model.file.is_quantised:
        raise InputError(
            f"{model.path} can't be retrained: it is quantised. Retrain the float model that it "
            "was made from, and quantise that again."
        )
    if model.file.is_huge:
        raise InputError(f"{model.path} can't be retrained: its weights are larger than 2 GiB.")
    stored, trainable = _find_weights(model)
    if not trainable:
        raise InputError(f"{model.path} can't be retrained: it stores no layer's weights.")
    return {name: numpy_helper.to_array(stored[name]).astype(np.float32) for name in trainable}


def trained_share(model: OnnxClassifier) -> float:
    """Of the values in the weights that the scores depend on."""
    stored, trainable = _find_weights(model)
    sizes = {name: math.prod(tensor.dims) for name, tensor in stored.items()}
    return sum(sizes[name] for name in trainable) / max(1, sum(sizes.values()))


def with_new_weights(model: OnnxClassifier, weights: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """The file's own graph, self-contained. Of its metadata, only our checksum changes."""
    proto = OnnxFile.read(model.path, unwraps=False).with_weights()
    stored = search.stored_tensors(proto)
    for name, values in weights.items():
        store(stored[name], values)
    return restamped(proto)


def restamped(proto: onnx.ModelProto) -> onnx.ModelProto:
    """If it has our checksum."""
    properties = properties_of(proto)
    if CHECKSUM in properties:
        stamp(proto, properties)
    return proto


def store(tensor: TensorProto, values: np.ndarray) -> None:
    """The tensor keeps its name and its type."""
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    tensor.CopyFrom(numpy_helper.from_array(values.astype(dtype), tensor.name))


def other_outputs(model: OnnxClassifier) -> dict[str, str]:
    """The outputs that retraining changes, but for the scores and what follows from them alone.

    Each comes with the float tensor to watch: itself, or the scores that a label is chosen from.
    """
    graph = normalise(model.file.with_weights()).graph
    scores = search.source_of(graph, model.signature.output, search.PASSING + search.SQUASHING)
    changed = set(trainable_weights(model))
    for node in graph.node:
        if scores not in node.output and changed & search.values_read(node):
            changed.update(node.output)
    changed &= search.from_image(graph, model.signature.input)
    watched = {}
    for value in graph.output:
        if value.name in changed:
            source = search.source_of(graph, value.name, search.PASSING)
            choices = [n for n in graph.node if n.op_type in search.CHOOSING]
            chosen_from = {node.output[-1]: node.input[0] for node in choices}
            watched[value.name] = chosen_from.get(source, value.name)
    samples = model.other_outputs(model.test_cards()[:1], list(watched.values()))
    pairs = zip(watched.items(), samples, strict=True)
    return {name: tensor for (name, tensor), sample in pairs if sample.dtype.kind == "f"}


def _find_weights(model: OnnxClassifier) -> tuple[dict[str, TensorProto], list[str]]:
    """Every weight, and the names of those that can be trained."""
    proto = normalise(model.file.with_weights())
    graph, stored = proto.graph, search.stored_tensors(proto)
    varying = search.from_image(graph, model.signature.input)
    learned = _after_first_layer(graph, varying, stored)
    used, fixed, in_layers = {model.signature.output}, set(), set()
    products = {node.output[0] for node in graph.node if search.is_layer(node)}
    for node in reversed(graph.node):
        sees_image = bool(varying.intersection(node.output))
        if used.intersection(node.output) and (node.output[0] in learned or not sees_image):
            settings = _settings_of(node, stored) - varying
            used |= search.values_read(node) - settings
            fixed |= settings
            fixed |= search.values_read(node) - set(node.input) - varying  # inside a branch
        is_bias = node.op_type == "Add" and products.intersection(node.input)
        if search.is_layer(node) or is_bias:
            in_layers |= set(node.input) - varying
        if not sees_image and not node.op_type.startswith("Reduce"):  # as a weight's norm is
            for names in (fixed, in_layers):
                if names.intersection(node.output):
                    names |= search.values_read(node)

    def is_weight(name: str, tensor: TensorProto) -> bool:
        # Outside a layer, a single number is an epsilon or part of a formula.
        is_many = math.prod(tensor.dims) > 1 or (name in in_layers and len(tensor.dims) > 0)
        is_float = tensor.data_type in search.FLOATS
        return name in used and is_float and is_many and not _is_mask(tensor)

    weights = {name: tensor for name, tensor in stored.items() if is_weight(name, tensor)}
    return weights, [name for name in weights if name not in fixed]


def _is_mask(tensor: TensorProto) -> bool:
    """It switches classes or attention off: by −∞ or near it, or by −100 among zeros."""
    values = numpy_helper.to_array(tensor).astype(np.float32)
    lowest = values.min()
    return bool(lowest < -1e8 or (lowest <= -100 and np.isin(values, [lowest, 0]).all()))


def _settings_of(node: onnx.NodeProto, stored: Mapping[str, TensorProto]) -> set[str]:
    pairs = zip(parameters_of(node), node.input, strict=False)
    settings = {name for parameter, name in pairs if parameter in _SETTINGS}
    if node.op_type in _POSITIVE:
        settings.add(node.input[_POSITIVE[node.op_type]])
    # torch exports GroupNorm with a scale of ones there, for which its module has no parameter.
    scale = stored.get(node.input[1]) if node.op_type == "InstanceNormalization" else None
    if scale and (numpy_helper.to_array(scale) == 1).all():
        settings.update(node.input[1:])
    return settings


def _after_first_layer(
    graph: onnx.GraphProto, varying: set[str], stored: Mapping[str, TensorProto]
) -> set[str]:
    """Whatever comes before these tensors only prepares the image."""
    firsts = []
    for node in graph.node:
        kernel = stored.get(node.input[1]) if node.op_type == "Conv" else None
        mixes_colours = kernel and set(kernel.dims[:2]) <= {1, 3} and set(kernel.dims[2:]) == {1}
        has_weights = search.is_layer(node) or any(part.HasField("g") for part in node.attribute)
        if has_weights and node.output[0] in varying and not mixes_colours:
            firsts.append(node.output[0])
    return search.from_image(graph, *firsts)
