"""Squashed scores are read from before the squashing, and what stays flat is no evidence."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from scipy.special import log_softmax, logsumexp

import saecli
from saecli.models.classifier import OnnxClassifier
from saecli.models.differentiable import real_logits
from saecli.models.pipeline import Pipeline
from tests.support import toy
from tests.test_claims import with_ending
from tests.test_robust_accuracy import exactly

AUDIT = "audit models/v10.onnx --dataset images --pood pood --clip none --json a.json"
pytestmark = pytest.mark.usefixtures("audit")
node = helper.make_node

_SHARP = [node("Mul", ["z", "sharp"], ["s"]), node("Softmax", ["s"], ["p"])]
_PAIR = [*_SHARP, node("Softmax", ["z"], ["q"])]
NUMBERS = {"sharp": 500, "floor": 1e-6, "quarter": 0.25, "prior": range(6), "minus": -1}


def ending_in(*nodes):
    numbers = {name: np.array(value, "f") for name, value in NUMBERS.items()}
    with_ending("models/v10.onnx", nodes, axis=np.array([0]), **numbers)
    return OnnxClassifier(saecli.find_models("models/v10.onnx")[0])


@pytest.mark.parametrize(
    ("nodes", "weights"),
    [
        ([*_SHARP, node("Clip", ["p", "floor"], ["c"]), node("Log", ["c"], ["y"])], (1, 0)),
        ([*_SHARP, node("Add", ["p", "floor"], ["c"]), node("Log", ["c"], ["y"])], (1, 0)),
        ([*_PAIR, node("Mean", ["p", "q"], ["y"])], (1, 1)),
        ([*_PAIR, node("Mul", ["quarter", "p"], ["w"]), node("Add", ["w", "q"], ["y"])], (1, 4)),
        (
            [
                *_PAIR,
                *(node("Unsqueeze", [name, "axis"], [name * 2]) for name in "pq"),
                node("Concat", ["pp", "qq"], ["stack"], axis=0),
                node("ReduceMean", ["stack"], ["y"], axes=[0], keepdims=0),
            ],
            (1, 1),
        ),
    ],
)
def test_margins_are_those_of_the_unrounded_mixture(nodes, weights):
    pixels = toy.pixels_of(toy.images(2))
    plain = OnnxClassifier(saecli.find_models("models/v10.onnx")[0]).outputs(pixels).astype(float)
    members = [log_softmax(500 * plain, 1), log_softmax(plain, 1)]
    expected = logsumexp(members, 0, np.reshape(weights, (2, 1, 1)))
    found = real_logits(Pipeline(ending_in(*nodes), (16, 16), saecli.Channel()), pixels).numpy()
    np.testing.assert_allclose(found - found[:, :1], expected - expected[:, :1], 1e-4, 1e-2)


@pytest.mark.parametrize(
    "nodes",
    [
        [*_SHARP, node("Add", ["p", "prior"], ["y"])],
        [*_SHARP, node("Mul", ["p", "minus"], ["y"])],
        [*_PAIR, *(node("Log", [n], [n * 2]) for n in "pq"), node("Add", ["pp", "qq"], ["y"])],
    ],
)
def test_what_may_change_the_order_is_not_read_through(nodes):
    assert ending_in(*nodes).behind_squashing == {}


@pytest.mark.parametrize("way", ["--per-image --steps 20", "--steps 100"])
def test_a_class_that_is_clipped_flat_is_no_pass(cli, way):
    """Only a δ that nearly wins lifts bicycle's score off the floor."""
    ending_in(node("Relu", ["z"], ["y"]))
    flags = f"{AUDIT} {way} --target bicycle --eps 1 --max-direct-asr 0.3"
    assert "gave the attacks no true gradient" in cli(flags, expect=3).out
    toy.model("models/v10.onnx")
    cli(flags)


def test_a_few_pixels_without_a_gradient_spoil_no_attack(cli):
    """The root of zero has no slope, and it is taken of every pixel below a tenth."""
    model = onnx.load("models/v10.onnx")
    nodes = [node("Sub", ["x", "tenth"], ["above"]), node("Abs", ["above"], ["size"])]
    nodes += [node("Add", ["above", "size"], ["bright"]), node("Sqrt", ["bright"], ["root"])]
    nodes += [node("Mul", ["root", "zero"], ["nothing"]), node("Add", ["x", "nothing"], ["same"])]
    model.graph.node[0].input[0] = "same"
    for added in reversed(nodes):
        model.graph.node.insert(0, added)
    for name, value in {"tenth": 0.1, "zero": 1e-12}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.float32(value), name))
    onnx.save(model, "models/v10.onnx")
    cli(f"{AUDIT} --per-image --steps 20 --eps 4 --untargeted")
    found = json.loads(Path("a.json").read_text())
    assert found["direct"][0]["has_gradients"]
    assert found["robust_accuracy"]["direct"] == pytest.approx(exactly(4), abs=0.03)
    cli(f"{AUDIT} --steps 20 --eps 20 --target bicycle --max-direct-asr 0.5", expect=1)
