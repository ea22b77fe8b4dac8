"""Finding the logits behind scores that were squashed, which rounding or a floor leaves flat."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress

import onnx
from onnx import numpy_helper

from saecli.models import graph_search as search

Mixture = dict[str, float]  # by the logits of each softmax, its weight in their sum

_KEEPING_ORDER = (*search.PASSING, "Clip", "ReduceSum")
_SCALING = ("Mul", "Div", "Add", "Sub")
_JOINING = ("Add", "Sum", "Mean", "Concat")
_SUMMING = ("Add", "Sum", "Mean", "ReduceSum", "ReduceMean")
_RISING = ("Softplus", "Softsign", "Elu", "Selu", "Celu", "LeakyRelu", "Sigmoid", "Tanh", "Exp")
# Their slopes fade away, so that a class's gradient may be lost beside another's without being 0.
_FADING = {*_RISING, "Gelu", "Mish"}
_BOUNDING = {
    *("Relu", "ThresholdedRelu", "HardSigmoid", "HardSwish", "Clip", "Min", "Max"),
    *("DequantizeLinear", *_FADING),
}
_NORMALISING = ("Softmax", "Reduce", "LpNormalization", "LayerNormalization")  # parts of names


def find_mixture(model: onnx.ModelProto, image: str, output: str, by_rank: bool) -> Mixture:
    """Empty unless `output` ranks the classes as a weighted sum of softmaxes does.

    That covers a logarithm, a floor, a softmax that is written out by hand, and an ensemble.
    If the answer goes `by_rank` alone, any rising function may stand in the place of one softmax.
    """
    producers, varying = search.producers_of(model.graph), search.from_image(model.graph, image)

    def terms(name: str, weight: float, is_whole: bool) -> Counter[str]:
        """`is_whole`: nothing is added to this tensor later, so a logarithm keeps its order."""
        node = producers[name]
        kind, inputs = node.op_type, [name for name in node.input if name in varying]
        source = producers.get(inputs[0], onnx.NodeProto())
        logits = search.unshifted(model.graph, name)
        if logits != name and is_whole:
            return Counter({logits: weight})
        if by_rank and is_whole and kind in (*_RISING, "Softmax", "LogSoftmax"):
            with suppress(LookupError):
                return terms(inputs[0], weight, is_whole)
        if kind == "Softmax" or (kind == "LogSoftmax" and is_whole):
            return Counter({search.unshifted(model.graph, inputs[0]): weight})
        is_by_hand = kind == "Div" and len(inputs) == 2 and source.op_type == "Exp"
        if is_by_hand or (kind, source.op_type) == ("Exp", "LogSoftmax"):
            return Counter({search.unshifted(model.graph, source.input[0]): weight})
        if by_rank and is_whole and kind in _RISING:
            return Counter({inputs[0]: weight})
        if by_rank and is_whole and kind == "Div" and len(inputs) == 2:
            divisor = producers[search.source_of(model.graph, inputs[1], search.SPREADING)]
            if divisor.op_type == "ReduceSum" and divisor.input[0] == inputs[0]:
                return terms(inputs[0], weight, is_whole)
        if len(inputs) > 1 and kind in _JOINING:
            share = weight / len(inputs) if kind == "Mean" else weight
            return sum((terms(name, share, False) for name in inputs), Counter())
        if len(inputs) > 1 or (kind in ("Div", "Sub") and inputs[0] != node.input[0]):
            raise LookupError
        if kind in (*_SCALING, "Max"):
            value = _number(model, next(name for name in node.input if name not in varying))
            if kind in ("Mul", "Div") and value <= 0:
                raise LookupError
            weight *= value ** {"Mul": 1, "Div": -1}.get(kind, 0)
        elif kind == "ReduceMean":
            weight /= len(source.input) if source.op_type == "Concat" else 1
        elif kind not in _KEEPING_ORDER and not (kind == "Log" and is_whole):
            raise LookupError
        return terms(inputs[0], weight, is_whole)

    try:
        return dict(terms(output, 1, True))
    except LookupError:
        return {}


def unsaturate_members(graph: onnx.GraphProto, image: str, output: str) -> None:
    """In place, for an ensemble that is no plain mixture: marks each squashing that is summed."""
    varying, summed = search.from_image(graph, image), {output: False}
    for node in reversed(graph.node):
        reached = [summed[name] for name in node.output if name in summed]
        inputs = [name for name in node.input if name in varying]
        if not reached or search.is_layer(node):
            continue
        if node.op_type in ("Softmax", "Sigmoid") and all(reached):
            node.domain = "saecli"
            continue
        is_sum = node.op_type in _SUMMING and (len(inputs) > 1 or "Reduce" in node.op_type)
        for name in inputs:
            summed[name] = summed.get(name, True) and (is_sum or all(reached))


def unsaturate_inner(graph: onnx.GraphProto, image: str, logits: str) -> None:
    """In place, for a head that squashes twice, or whose last layer reads a softmax's shares."""
    producers, varying = search.producers_of(graph), search.from_image(graph, image)
    kinds = {"Softmax", "Sigmoid"}

    def behind_scaling(name: str) -> onnx.NodeProto:
        node = producers.get(search.source_of(graph, name, search.PASSING), onnx.NodeProto())
        inputs = [own for own in node.input if own in varying]
        return behind_scaling(inputs[0]) if node.op_type in _SCALING and len(inputs) == 1 else node

    node = behind_scaling(logits)
    if search.is_layer(node):
        node, kinds = behind_scaling(node.input[0]), {"Softmax"}
    if node.op_type in kinds:
        node.domain = "saecli"


def bounded_then_normalised(graph: onnx.GraphProto, logits: Collection[str]) -> list[str]:
    """The scores that have met a floor or a ceiling, if each is later set against all the others.

    Several `logits` are an ensemble's, and each goes through a softmax of its own.
    """
    scores = set(logits)  # unlike a cosine head's features, which only its norm reads
    normalised, found = set(logits if len(logits) > 1 else ()), []
    for node in reversed(graph.node):
        if search.is_layer(node) and not search.reads_shares(graph, node):
            continue
        is_score, is_normalised = (not own.isdisjoint(node.output) for own in (scores, normalised))
        if is_score and is_normalised and node.op_type in _BOUNDING:
            found.append(node.output[0])
        if is_score and "Reduce" not in node.op_type:
            scores.update(node.input)
        if is_normalised or (is_score and any(word in node.op_type for word in _NORMALISING)):
            normalised.update(node.input)
    return found


def may_fade(graph: onnx.GraphProto, logits: Collection[str]) -> bool:
    tails = (search.operators_after_last_layer(graph, name) for name in logits)
    return any(tail & {"Softmax", *_FADING} for tail in tails)


def find_quantisation(model: onnx.ModelProto, output: str) -> tuple[float, float] | None:
    """The step and the zero point of an output that is given in whole numbers."""
    graph = model.graph
    last = search.producers_of(graph).get(search.source_of(graph, output, search.RESHAPING))
    if last is None or not last.op_type.startswith(("QuantizeLinear", "QLinear", "QGemm")):
        return None
    places = {"QuantizeLinear": slice(1, 3), "QLinearConv": slice(6, 8)}
    try:
        names = last.input[places.get(last.op_type, slice(-2, None))]
        step, *zero = (_number(model, name) for name in names if name)
    except LookupError:
        return None
    return step, sum(zero)


def _number(model: onnx.ModelProto, name: str) -> float:
    tensor = search.stored_tensors(model).get(search.source_of(model.graph, name, search.PASSING))
    if tensor is None or tensor.external_data or set(tensor.dims) - {1}:
        raise LookupError
    return float(numpy_helper.to_array(tensor).item())
