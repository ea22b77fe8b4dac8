"""Which stored tensors are trained, and that training them is what the written file does."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from cil_export.common.errors import InputError
from cil_export.common.pixels import to_images
from saecli.models.classifier import OnnxClassifier
from saecli.models.spec import ModelIO, ModelSpec
from saecli.models.surrogate import Surrogate
from saecli.models.weights import other_outputs, trainable_weights, trained_share, with_new_weights
from tests.support import toy
from tests.support.graphs import graph, normal

node = helper.make_node
PIXELS = toy.pixels_of(toy.images(1))
LEARNED = {"kernel", "shift", "gamma", "beta", "layer_scale", "position", "weight", "bias"}


def opened(proto, name="model.onnx", **io):
    onnx.save(proto, name)
    return OnnxClassifier(ModelSpec(Path(name), io=ModelIO(**io)))


def network():
    """With a cosine head, and a constant of each kind that isn't a weight."""
    nodes = [
        node("Sub", ["x", "mean"], ["centred"]),
        node("Mul", ["centred", "gain"], ["normal"]),
        node("Resize", ["normal", "", "scales"], ["small"]),
        node("Conv", ["small", "kernel", "shift"], ["maps"]),
        node("Relu", ["maps"], ["active"]),
        node("BatchNormalization", ["active", "gamma", "beta", "average", "variance"], ["even"]),
        node("Mul", ["even", "layer_scale"], ["scaled"]),
        node("ReduceMean", ["scaled"], ["pooled"], axes=[2, 3], keepdims=0),
        node("Add", ["pooled", "position"], ["placed"]),
        node("Add", ["placed", "epsilon"], ["features"]),
        node("ReduceL2", ["weight"], ["length"], axes=[1]),
        node("Div", ["weight", "length"], ["unit"]),
        node("Transpose", ["unit"], ["columns"]),
        node("MatMul", ["features", "columns"], ["product"]),
        node("Add", ["product", "bias"], ["logits"]),
    ]
    values = iter(normal(12, 16) / 4)
    tensors = {name: next(values) for name in ("shift", "gamma", "beta", "average", "position")}
    tensors |= {
        "mean": np.full((3, 1, 1), 0.5, np.float32),
        "gain": np.full((3, 1, 1), 4, np.float32),
        "scales": np.array([1, 1, 0.5, 0.5], np.float32),
        "kernel": normal(16, 3, 3, 3) / 4,
        "variance": 1 + np.abs(next(values)),
        "layer_scale": next(values).reshape(16, 1, 1),
        "epsilon": np.array([1e-6], np.float32),
        "weight": normal(5, 16),
        "bias": normal(5),
    }
    return graph(nodes, tensors)


def in_constants(proto):
    tensors = proto.graph.initializer
    for tensor in tensors:
        proto.graph.node.insert(0, node("Constant", [], [tensor.name], value=tensor))
    del tensors[:]
    return proto


def in_a_function(proto):
    body = list(in_constants(proto).graph.node), list(proto.opset_import)
    proto.functions.append(helper.make_function("own", "Net", ["x"], ["logits"], *body))
    del proto.graph.node[:]
    proto.graph.node.append(node("Net", ["x"], ["logits"], domain="own"))
    proto.opset_import.append(helper.make_opsetid("own", 1))
    return proto


def in_halves(proto):
    for tensor in proto.graph.initializer:
        name, half = tensor.name, numpy_helper.to_array(tensor).astype(np.float16)
        tensor.CopyFrom(numpy_helper.from_array(half, f"half/{name}"))
        proto.graph.node.insert(0, node("Cast", [tensor.name], [name], to=TensorProto.FLOAT))
    return proto


def optimised(proto):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "optimised.onnx", 3
    onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    return onnx.load("optimised.onnx")


FORMS = [lambda proto: proto, in_constants, in_a_function, in_halves]


@pytest.mark.parametrize("form", FORMS)
def test_weights_are_found_and_constants_are_left(form):
    model = opened(form(network()))
    assert {name.rpartition("/")[2] for name in trainable_weights(model)} == LEARNED
    assert trained_share(model) == 1


@pytest.mark.parametrize("form", [*FORMS, optimised])
def test_the_written_file_computes_what_was_trained(form):
    model = opened(form(network()))
    weights = trainable_weights(model)
    assert sum(value.size for value in weights.values()) >= 16 * 27 + 5 * 16
    changed = {name: (1.25 * value).astype("f2").astype("f4") for name, value in weights.items()}
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in changed.items()}
    logits = Surrogate(model, model.size, 4, tensors)(to_images(torch.tensor(PIXELS))).logits
    assert all(part.any() for part in torch.autograd.grad(logits[0, 0], [*tensors.values()]))
    written = opened(with_new_weights(model, changed), "new.onnx").outputs(PIXELS)
    assert np.allclose(written, logits.detach(), atol=1e-4)
    assert not np.allclose(written, model.outputs(PIXELS), atol=1e-2)


def test_a_tensor_that_is_also_a_statistic_lowers_the_share():
    proto = network()
    proto.graph.node[8].input[1] = "variance"
    model = opened(proto)
    assert "variance" not in trainable_weights(model)
    trained = 16 * 27 + 4 * 16 + 5 * 16 + 5
    assert trained_share(model) == pytest.approx(trained / (trained + 16))


@pytest.mark.parametrize("off", [-100, -np.inf])
def test_a_mask_is_no_weight(off):
    proto = network()
    proto.graph.initializer[-1].raw_data = np.array([0, 0, 0, off, off], "f4").tobytes()
    assert set(trainable_weights(opened(proto))) == LEARNED - {"bias"}


def test_tokens_that_are_joined_to_the_features_are_weights():
    nodes = [
        node("Conv", ["x", "kernel"], ["maps"], strides=[toy.SIDE] * 2),
        node("Concat", ["first", "second", "maps"], ["tokens"], axis=3),
        node("ReduceMean", ["tokens"], ["logits"], axes=[2, 3], keepdims=0),
    ]
    tensors = {"kernel": normal(4, 3, 3, 3), "first": normal(1, 4, 1, 1)}
    tensors["second"] = -tensors["first"]
    assert set(trainable_weights(opened(graph(nodes, tensors)))) == set(tensors)


def test_standardised_weights_can_be_trained():
    nodes = [
        node("BatchNormalization", ["w", "one", "nil", "nil", "one"], [*"vab"], training_mode=1),
        node("Reshape", ["v", "shape"], ["kernel"]),
        node("Conv", ["x", "kernel"], ["maps"]),
        node("ReduceMean", ["maps"], ["logits"], axes=[2, 3], keepdims=0),
    ]
    tensors = {"w": normal(1, 4, 27), "one": np.ones(4, "f4"), "nil": np.zeros(4, "f4")}
    model = opened(graph(nodes, tensors | {"shape": np.array([4, 3, 3, 3])}))
    weights = {name: torch.tensor(value) for name, value in trainable_weights(model).items()}
    logits = Surrogate(model, model.size, 4, weights)(to_images(torch.tensor(PIXELS))).logits
    assert [*weights] == ["w"] and np.allclose(logits, model.outputs(PIXELS), atol=1e-5)


def with_other_outputs():
    proto = network()
    proto.graph.initializer.append(numpy_helper.from_array(normal(16, 2), "second"))
    names = {"domain": "ai.onnx.ml", "classlabels_strings": list("abcde")}
    proto.graph.node.extend([
        node("Softmax", ["logits"], ["shares"]),
        node("ZipMap", ["shares"], ["by_name"], **names),
        node("MatMul", ["features", "second"], ["grain"]),
        node("ArgMax", ["grain"], ["is_grainy"], axis=1),
    ])  # fmt: skip
    outputs = ["shares", "by_name", "is_grainy", "maps", "normal"]
    proto.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    return proto


def test_no_new_weights_leave_the_file_as_it_is():
    assert with_new_weights(opened(with_other_outputs()), {}) == with_other_outputs()


def test_other_outputs_are_those_that_training_can_change():
    model = opened(with_other_outputs())
    watched = other_outputs(model)
    assert watched == {"is_grainy": "grain", "maps": "maps"}
    surrogate = Surrogate(model, model.size, 4)
    surrogate.read_layers(*watched.values())
    layers = surrogate(to_images(torch.tensor(PIXELS))).layers
    for ours, real in zip(layers, model.other_outputs(PIXELS, [*watched.values()]), strict=True):
        assert ours.shape == real.shape and np.allclose(ours, real, atol=1e-4)


def test_bytes_that_the_graph_scales_count_as_quantised():
    nodes = [
        node("Flatten", ["x"], ["row"]),
        node("Cast", ["bytes"], ["whole"], to=TensorProto.FLOAT),
        node("Mul", ["whole", "steps"], ["weight"]),
        node("MatMul", ["row", "weight"], ["logits"]),
    ]
    tensors = {"bytes": (9 * normal(3 * toy.SIDE**2, 4)).astype(np.int8), "steps": normal(4)}
    with pytest.raises(InputError, match="it is quantised"):
        trainable_weights(opened(graph(nodes, tensors)))


def test_an_optimised_resnet_is_trained_whole(shared):
    proto = onnx.load(shared / "models/icarl-cifar100/model_3.onnx")
    plain = sum(np.prod(tensor.dims) for tensor in proto.graph.initializer if len(tensor.dims) > 1)
    model = opened(optimised(proto))
    assert sum(value.size for value in trainable_weights(model).values()) >= plain
    assert trained_share(model) == 1
