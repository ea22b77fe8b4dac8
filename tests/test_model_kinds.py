"""Models that are random, oblong, quantised by torch, or too large for one protobuf message."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from saecli import InputError, ModelIO, find_models
from saecli.models import onnx_file
from saecli.models.classifier import OnnxClassifier
from saecli.models.sequence import write_sequence
from saecli.models.spec import ModelSpec
from saecli.models.surrogate_checks import checked_surrogate
from tests.support import toy
from tests.support.graphs import graph, normal
from tests.test_weights import PIXELS, in_a_function, opened

node = helper.make_node


def around(*nodes, **tensors):
    """A small classifier, with `nodes` between its `maps` and what is `pooled`."""
    every = [
        node("Conv", ["x", "kernel"], ["maps"]),
        *nodes,
        node("ReduceMean", [nodes[-1].output[0]], ["pooled"], axes=[2, 3], keepdims=0),
        node("MatMul", ["pooled", "weight"], ["logits"]),
    ]
    arrays = {name: np.array(value) for name, value in tensors.items()}
    return graph(every, {"kernel": normal(4, 3, 3, 3), "weight": normal(4, 5), **arrays})


def dropout(ratio, mode):
    return around(node("Dropout", ["maps", "r", "m"], ["kept"]), r=np.float32(ratio), m=mode)


def noisy(condition):
    def branch(*nodes):
        outputs = [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)]
        return helper.make_graph(nodes, "branch", [], outputs)

    draw = node("RandomNormalLike", ["maps"], ["noise"], scale=1e-9)
    branches = {
        "then_branch": branch(draw, node("Add", ["maps", "noise"], ["a"])),
        "else_branch": branch(node("Identity", ["maps"], ["b"])),
    }
    return around(node("If", ["is_training"], ["seen"], **branches), is_training=condition)


@pytest.mark.parametrize(
    "proto", [dropout(1e-9, True), in_a_function(dropout(1e-9, True)), noisy(True)]
)
def test_randomness_too_rare_to_see_is_refused(proto):
    with pytest.raises(InputError, match=r"(Dropout|RandomNormalLike) in training mode"):
        opened(proto)


@pytest.mark.parametrize("proto", [dropout(0.5, False), dropout(0, True), noisy(False)])
def test_randomness_that_is_switched_off_is_accepted(proto):
    plain = opened(around(node("Identity", ["maps"], ["same"])), "plain.onnx")
    assert np.allclose(opened(proto).outputs(PIXELS), plain.outputs(PIXELS), atol=1e-5)


def test_randomness_in_another_output_is_accepted():
    proto = around(node("RandomNormalLike", ["maps"], ["noise"]), node("Relu", ["maps"], ["on"]))
    proto.graph.output.append(helper.make_empty_tensor_value_info("noise"))
    assert opened(proto).width == 5


def test_a_cast_between_quantising_and_dequantising_is_attacked():
    proto = around(
        node("QuantizeLinear", ["maps", "step", "zero"], ["levels"]),
        node("Cast", ["levels"], ["same"], to=TensorProto.UINT8),
        node("DequantizeLinear", ["same", "step", "zero"], ["rounded"]),
        step=np.float32(0.1),
        zero=np.uint8(128),
    )
    checked_surrogate(opened(proto), PIXELS, 4)  # onnxruntime confirms outputs and gradients


def test_weights_too_large_for_one_message_are_attacked(monkeypatch):
    path = toy.model("m.onnx", external=True)
    monkeypatch.setattr(onnx_file, "MAX_GRAPH_BYTES", 2 * path.stat().st_size)
    model = OnnxClassifier(ModelSpec(path))
    assert model.file.with_weights().ByteSize() < onnx_file.MAX_GRAPH_BYTES
    checked_surrogate(model, PIXELS, 4)


@pytest.mark.parametrize("size", ["12x20", "12,20", "12 × 20", [12, 20]])
def test_an_oblong_size_is_the_height_and_then_the_width(size):
    proto = around(node("Relu", ["maps"], ["on"]))
    for dim in proto.graph.input[0].type.tensor_type.shape.dim[2:]:
        dim.Clear()
    assert opened(proto, size=size).prepare(PIXELS).shape[2:] == (12, 20)


@pytest.mark.parametrize("size", ["0x4", "1x2x3", "tall", 1.5, True, 10**6])
def test_other_sizes_are_refused(size):
    with pytest.raises(ValueError, match="side"):
        ModelIO(size=size)


def test_a_size_that_the_graph_contradicts_is_refused():
    with pytest.raises(InputError, match="only takes 16×16"):
        opened(onnx.load(toy.model("m.onnx")), size="16x32")


@pytest.mark.parametrize("size", [16, (12, 20)])
def test_a_written_sequence_is_read_back(size):
    labels = ("del\x7fete", 'a "quote"', "🐈", "back\\slash")
    spec = ModelSpec(toy.model("m.onnx", 4).resolve(), labels, ModelIO(size=size, mean=0.5), 3)
    write_sequence(Path("own.toml"), [spec])
    assert find_models("own.toml") == [spec] and spec.io.size == size
