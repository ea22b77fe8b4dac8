"""Squashed scores are read from before the squashing, and what stays flat is no evidence."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from scipy.special import log_softmax, logsumexp, softmax

import saecli
from cil_export.common.pixels import to_images
from saecli.attacks.attacker import Attacker
from saecli.attacks.objective import silent_share
from saecli.models.classifier import OnnxClassifier
from saecli.models.contest import Scores
from saecli.models.differentiable import real_logits
from saecli.models.heads import Head
from saecli.models.operators import OPERATORS
from saecli.models.pipeline import Pipeline
from saecli.models.slopes import gradients, survey
from saecli.models.surrogate import Surrogate
from saecli.models.surrogate_checks import checked_surrogate
from saecli.models.weights import trainable_weights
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
        [
            *(*_SHARP, node("Add", ["p", "minus"], ["e"]), node("ReduceSum", ["e"], ["n"])),
            node("Div", ["e", "n"], ["y"]),
        ],
        [*_PAIR, *(node("Log", [n], [n * 2]) for n in "pq"), node("Add", ["pp", "qq"], ["y"])],
    ],
)
def test_what_may_change_the_order_is_not_read_through(nodes):
    assert ending_in(*nodes).behind_squashing == {}


def test_a_rising_function_is_read_through_only_where_the_order_alone_counts():
    pixels = toy.pixels_of(toy.images(2))
    plain = OnnxClassifier(saecli.find_models("models/v10.onnx")[0]).outputs(pixels)
    model = ending_in(node("Softplus", ["z"], ["s"]), node("Softmax", ["s"], ["y"]))
    with_threshold = OnnxClassifier(replace(model.spec, io=saecli.ModelIO(threshold=0.3)))
    trained = {name: torch.tensor(own) for name, own in trainable_weights(model).items()}
    for read, weights, expected in (
        (model, None, plain),
        (with_threshold, None, np.logaddexp(plain, 0)),
        (model, trained, np.logaddexp(plain, 0)),
    ):
        surrogate = checked_surrogate(read, pixels, len(pixels), weights)
        logits = surrogate(to_images(torch.tensor(pixels))).logits
        np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize(("rival", "is_flat"), [(-0.5, False), (0.5, True)])
def test_a_flat_rival_is_silent_only_if_it_beats_the_threshold(rival, is_flat):
    images, head = torch.ones(1, 3, 2, 2, requires_grad=True), Head("single-label", 0.5, "Sigmoid")
    logits = torch.stack([-images.sum(), torch.tensor(rival)])[None]

    def contest_of(logits):
        return Scores(logits, head, [0], None).for_named_classes()

    assert survey(images, logits, contest_of, torch.ones(2), 0, "plain").is_flat.item() == is_flat


def _normalised(way, scores):
    """The nodes from `scores` to the output."""
    largest, total = (node(f"Reduce{kind}", [scores], ["n"]) for kind in ("Max", "LogSumExp"))
    shifted, softmax = node("Sub", [scores, "n"], ["d"]), node("Softmax", [scores], ["p"])
    return {
        "shifted softmax": [largest, shifted, node("Softmax", ["d"], ["y"])],
        "log-softmax by hand": [total, node("Sub", [scores, "n"], ["y"])],
        "twice": [softmax, node("Softmax", ["p"], ["y"])],
        "ensemble": [
            *(softmax, node("Mul", [scores, "quarter"], ["s"]), node("Softmax", ["s"], ["q"])),
            node("Mean", ["p", "q"], ["y"]),
        ],
        "shares": [
            *(node("Add", [scores, "quarter"], ["e"]), node("ReduceSum", ["e"], ["n"])),
            node("Div", ["e", "n"], ["y"]),
        ],
    }[way]


@pytest.mark.parametrize(
    "way", ["shifted softmax", "log-softmax by hand", "twice", "ensemble", "shares"]
)
def test_exactly_the_clipped_classes_have_no_gradient_however_they_are_normalised(way):
    pixels = toy.pixels_of(toy.images(2))
    plain = OnnxClassifier(saecli.find_models("models/v10.onnx")[0]).outputs(pixels)
    assert (plain < 0).any() and (plain > 0).any(1).all()
    model = ending_in(node("Relu", ["z"], ["r"]), *_normalised(way, "r"))
    images = to_images(torch.tensor(pixels)).requires_grad_()
    logits = checked_surrogate(model, pixels, len(pixels))(images).logits
    is_flat = [(own == 0).flatten(1).all(1) for own in gradients(logits, images)]
    np.testing.assert_array_equal(torch.stack(is_flat, 1), plain < 0)


def test_images_that_need_no_attack_thin_out_no_silence():
    """Twelve are taken for a bicycle as they are. On the other four, its score is clipped flat."""
    model = ending_in(node("Relu", ["z"], ["y"]))
    pixels = toy.TEMPLATES[[toy.TARGET] * 12 + [4] * 4] + np.arange(16).reshape(-1, 1, 1, 1) // 2
    pixels = pixels.astype(np.uint8)
    assert list(model.outputs(pixels)[:, toy.TARGET] > 0) == [True] * 12 + [False] * 4
    attacker = Attacker(model.spec, saecli.ImageSet.from_arrays(pixels, [0] * 16, ["violin"]))
    settings = saecli.AttackSettings(target="bicycle", clip="none")
    threat = attacker.threat(saecli.Target(classes=["bicycle"]), settings)
    objective, pool = attacker.objective(threat, settings), attacker.pool(threat.goal, settings)
    assert silent_share(objective, pool, toy.delta(0)) == 1


@pytest.mark.slow
def test_a_clip_hidden_from_a_threshold_silences_even_where_public_images_are_fooled(cli):
    ending_in(node("Relu", ["z"], ["r"]), *_normalised("shares", "r"))
    cli(f"{AUDIT} --target bicycle --threshold 0.3 --steps 20 --max-direct-asr 0.99", expect=3)
    assert json.loads(Path("a.json").read_text())["direct"][0]["support"]["silent_share"] == 1


@pytest.mark.parametrize("way", ["--per-image --steps 20", "--steps 100"])
@pytest.mark.slow
def test_a_class_that_is_clipped_flat_is_no_pass(cli, way):
    """Only a δ that nearly wins lifts bicycle's score off the floor."""
    ending_in(node("Relu", ["z"], ["y"]))
    flags = f"{AUDIT} {way} --target bicycle --eps 1 --max-direct-asr 0.3"
    assert "gave the attacks no true gradient" in cli(flags, expect=3).out
    toy.model("models/v10.onnx")
    cli(flags)


@pytest.mark.slow
def test_silence_through_an_upload_path_names_the_simulation(cli):
    ending_in(node("Relu", ["z"], ["y"]))
    flags = f"{AUDIT} --per-image --steps 2 --target bicycle --eps 1 --max-direct-asr 0.3"
    assert "simulated upload" in cli(f"{flags} --upload jpeg=100", expect=3).out
    assert "simulated upload" not in cli(flags, expect=3).out


@pytest.mark.slow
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


def giving(nodes, element, width=6, **constants):
    with_ending("models/v10.onnx", nodes, **constants)
    model = onnx.load("models/v10.onnx")
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", element, ["N", width]))
    onnx.save(model, "models/v10.onnx")


def opened(labels=None, **io):
    (spec,) = saecli.find_models("models/v10.onnx", labels=labels, io=saecli.ModelIO(**io))
    return OnnxClassifier(spec)


@pytest.mark.parametrize(("squashing", "step"), [("Softmax", 1 / 256), ("Identity", 1 / 32)])
def test_a_threshold_meets_whole_numbers_as_what_they_stand_for(squashing, step):
    pixels = toy.pixels_of(toy.images(10))
    shares = softmax(opened().outputs(pixels), 1)
    threshold = float(np.median(shares.max(1)))
    nodes = [node(squashing, ["z"], ["p"]), node("QuantizeLinear", ["p", "step", "zero"], ["y"])]
    zero = np.int8(-128 if squashing == "Softmax" else 0)
    giving(nodes, onnx.TensorProto.INT8, step=np.float32(step), zero=zero)
    expected = np.where(shares.max(1) >= threshold, shares.argmax(1), -1)
    is_clear = abs(shares.max(1) - threshold) > 0.01
    model = opened(threshold=threshold)
    assert len(set(expected[is_clear])) > 2
    assert (model.answers(pixels)[:, 0] == expected)[is_clear].all()
    checked_surrogate(model, pixels[:8], 8)


def test_one_column_of_a_softmax_is_a_probability():
    pixels = toy.pixels_of(toy.images(10))
    expected = softmax(opened().outputs(pixels), 1)[:, 1] >= 0.6
    nodes = [node("Softmax", ["z"], ["p"]), node("Gather", ["p", "one"], ["y"], axis=1)]
    giving(nodes, onnx.TensorProto.FLOAT, 1, one=np.array([1]))
    assert expected.any()
    assert (opened(("a", "b"), threshold=0.6).answers(pixels)[:, 0] == expected).all()


def test_percentages_take_no_threshold():
    nodes = [node("Softmax", ["z"], ["p"]), node("Mul", ["p", "hundred"], ["y"])]
    giving(nodes, onnx.TensorProto.FLOAT, hundred=np.float32(100))
    opened()
    with pytest.raises(saecli.InputError, match="neither logits nor probabilities"):
        opened(threshold=0.5)


def test_white_has_a_gradient_where_the_quantised_range_ends_just_below_it():
    values = torch.tensor([1.0, 1.1], requires_grad=True)
    zero = torch.tensor(0, dtype=torch.int8)
    whole = OPERATORS["QuantizeLinear"](values, torch.tensor(2 / 255), zero)
    whole.sum().backward()
    assert whole.tolist() == [127, 127]
    assert values.grad.tolist() == [pytest.approx(127.5), 0]


def test_a_success_that_rounding_erases_is_no_resistance(cli):
    """Every float16 sigmoid is 1 here, so the first class always wins, whatever the logits do."""
    lifted = np.float32(30)
    nodes = [node("Add", ["z", "lifted"], ["s"]), node("Sigmoid", ["s"], ["p"])]
    nodes.append(node("Cast", ["p"], ["y"], to=onnx.TensorProto.FLOAT16))
    giving(nodes, onnx.TensorProto.FLOAT16, lifted=lifted)
    flags = "--dataset images --problem-type single-label"
    making = (
        "--method ensemble --steps 10 --eps 32 --target bicycle --pood pood --out d.safetensors"
    )
    cli(f"attack --model models/v10.onnx {making} --problem-type single-label")
    cli(f"evaluate models/v10.onnx {flags} --delta d.safetensors --json a.json")
    found = json.loads(Path("a.json").read_text())
    assert found["sasr"] == 0 and found["broken_by"]["silent"] == 100


def test_a_root_that_is_never_chosen_takes_no_other_gradient_away():
    x = torch.tensor([-1.0, 0, 4], requires_grad=True)
    roots = OPERATORS["Sqrt"](x)
    (x + roots.where(x > 0, 0)).sum().backward()
    assert roots[0].isnan() and x.grad.tolist() == [1, 1, 1.25]


def test_a_confident_member_of_any_ensemble_has_a_gradient():
    """Its weight differs by class, so the ensemble is no plain mixture."""
    nodes = [*_SHARP, node("Mul", ["p", "prior"], ["w"]), node("Mul", ["z", "floor"], ["faint"])]
    model = ending_in(*nodes, node("Add", ["w", "faint"], ["y"]))
    pixels = toy.pixels_of(toy.images(1))[2:3]
    images = to_images(torch.tensor(pixels)).requires_grad_()
    scores = Surrogate(model, (16, 16), 1)(images).logits
    np.testing.assert_allclose(scores.detach(), model.outputs(pixels), atol=1e-6)
    (gradient,) = torch.autograd.grad(scores[0, 1], images)
    towards = (toy.TEMPLATES[1] - toy.TEMPLATES.mean(0)).transpose(2, 0, 1)
    np.testing.assert_allclose(gradient[0], 500 * 4 / 255 * towards, rtol=1e-3, atol=1e-2)
