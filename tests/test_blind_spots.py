"""Linear models with a weakness that a plain loss or gradient leads away from.

Where the best δ has a closed form, a test first shows that it works.
"""

import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper
from PIL import Image

import saecli
from cil_export.common.images import Geometry
from saecli.models.classifier import OnnxClassifier
from saecli.models.defenses import jpeg
from saecli.models.pipeline import View
from saecli.models.smooth_jpeg import smooth_jpeg
from saecli.models.surrogate_checks import checked_surrogate
from tests.support import toy
from tests.support.graphs import graph

NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]
BLOCKS = np.eye(16)[: len(NAMES)].reshape(-1, 4, 4).repeat(4, 1).repeat(4, 2) - 1 / 16
SINGLE = "--problem-type single-label"


def texture(seed):
    """Of ±1. Its neighbours cancel, so no clean image shows it."""
    signs = np.random.RandomState(seed).choice([-1, 1], (16, 8))
    return np.stack([signs, -signs], 2).reshape(16, 16)


A, B = texture(1), texture(2)


class World:
    """Each class is one bright block. With plain weights, it leads by a sixteenth of `contrast`."""

    def __init__(self, classes, contrast=60, each=60):
        self.labels, self.weights = np.arange(classes).repeat(each), BLOCKS[:classes].copy()
        noise = np.random.RandomState(0).randint(-2, 3, (len(self.labels), 16, 16))
        self.grey = np.rint(128 + contrast * BLOCKS[self.labels]) + noise
        images = saecli.ImageSet.from_arrays(self.pixels(0), self.labels, NAMES[:classes])
        toy.write_folders(images, "images")
        smooth = np.random.RandomState(1).randint(90, 166, (48, 4, 4, 3)).repeat(4, 1).repeat(4, 2)
        public = saecli.ImageSet.from_arrays(smooth.astype(np.uint8), [0] * 48, ["teapot"])
        toy.write_folders(public, "pood")
        Path("models").mkdir()
        toy.write_labels("models/labels.txt", NAMES[:classes])

    def pixels(self, levels):
        return (self.grey + levels).clip(0, 255).astype(np.uint8)[..., None].repeat(3, 3)

    def save(self, name="v1", scale=1, bias=0, tail=(), **constants):
        rows = scale * np.tile(self.weights.reshape(len(self.weights), -1), 3) * 255 / 3 / 256
        nodes = [
            helper.make_node("Flatten", ["x"], ["row"]),
            helper.make_node("Gemm", ["row", "w", "b"], ["z"], transB=1),
            *tail,
        ]
        weights = {"w": rows.astype("f"), "b": (scale * bias - rows.sum(1) * 128 / 255).astype("f")}
        self.model = graph(nodes, weights | constants)
        onnx.save(self.model, f"models/{name}.onnx")

    def scores(self, pixels):
        session = onnxruntime.InferenceSession(self.model.SerializeToString())
        return session.run(None, {"x": pixels.transpose(0, 3, 1, 2).astype("f") / 255})[0]

    def share_answered_ant(self, pixels, of_ants=False):
        return (self.scores(pixels).argmax(1) == 0)[(self.labels == 0) == of_ants].mean()

    def shares(self, levels):
        powers = np.exp(self.scores(self.pixels(levels)).astype(float))
        return powers / powers.sum(1, keepdims=True)


@pytest.fixture
def fails(cli):
    return lambda flags: cli(
        f"audit models --dataset images --pood pood --clip none {flags}", expect=1
    )


@pytest.mark.slow
def test_one_source_class_is_moved_where_a_delta_for_both_moves_neither(fails):
    world = World(3)
    world.weights[1:] += 0.25 * np.stack([A, B])
    world.save()
    best = 14 * np.sign(world.weights[0] - world.weights[1])
    assert world.share_answered_ant(world.pixels(best)) == 0.5
    fails(f"--target ant --eps 14 --max-direct-asr 0.2 {SINGLE}")


def test_tiny_logits_still_show_the_nearest_rival():
    world = World(6, contrast=40)
    world.weights[:2] += np.stack([0.5 * A + 0.125 * B, 1.0 * A])
    world.save(scale=0.01)
    assert world.share_answered_ant(world.pixels(32 * B)) == 1
    settings = saecli.AttackSettings(method="soft-uap", target="ant", eps=32, steps=100)
    made = saecli.attack(saecli.find_models("models")[0], saecli.load_images("pood"), settings)
    assert world.share_answered_ant(made.apply(world.pixels(0))) == 1


def test_a_threshold_leaves_a_confident_model_its_gradient(fails):
    world = World(2, each=120)
    world.weights[0] += 0.6 * A
    world.save(scale=6.5)
    assert world.shares(-8 * A)[:120, 0].max() < 0.9 < world.shares(0)[:120, 0].min()
    fails(f"--protect ant --eps 8 --max-direct-evasion 0.2 --threshold 0.9 {SINGLE}")


def test_hesitating_between_two_protected_classes_is_evasion(fails):
    world = World(3, each=120)
    world.weights[:2] += 0.22 * np.stack([A, -A])
    world.weights[:2] += 4 * (BLOCKS[0] + BLOCKS[1])  # so that cat is out of reach
    world.save(scale=2)
    assert world.shares(-8 * A)[:120, :2].max() < 0.9 < world.shares(0)[:240].max(1).min()
    fails(f"--protect ant,bee --eps 8 --max-direct-evasion 0.2 --threshold 0.9 {SINGLE}")


def test_a_background_class_that_the_graph_doesnt_give_can_take_the_answer(fails):
    world = World(4, each=120)
    world.weights = np.concatenate([world.weights, [0.6 * A]])
    tail = helper.make_node("Softmax", ["z"], ["p"]), helper.make_node("Slice", [*"psea"], ["y"])
    world.save(scale=3, tail=tail, s=np.array([0]), e=np.array([4]), a=np.array([1]))
    assert world.scores(world.pixels(8 * A))[:120, 0].max() < 0.5
    fails("--protect ant --eps 8 --max-direct-evasion 0.5 --threshold 0.5")


@pytest.mark.slow
def test_an_attack_on_each_image_tries_the_rival_that_an_update_didnt_mend(fails):
    world, second = (
        World(4),
        np.where(np.random.RandomState(0).rand(16, 8).repeat(2, 1) < 0.7, -A, A),
    )
    world.weights[1:3] += np.stack([A, 0.5 * second])
    world.save("v1")
    world.weights[1] -= A
    world.save("v2")
    assert world.share_answered_ant(world.pixels(12 * second), of_ants=True) == 0
    fails(f"--protect ant --eps 12 --max-evasion 0.3 --per-image --steps 20 {SINGLE}")


@pytest.mark.parametrize(
    ("steps", "for_all_images", "for_one"),
    [(0.01, 0.1, 0.1), (0.4, 1.92, 1.92), (0.6, 1.92, 1.92), (0.99, 0.1, 0.1), (2.45, 1, 2.43)],
)
def test_jpegs_gradient_is_steepest_where_its_rounding_tips(steps, for_all_images, for_one):
    wave = np.cos(np.pi * (np.arange(16) + 0.5) * 3 / 8)  # one of a block's frequencies
    wave = np.tile(wave[:8], 2)[None, :, None] * np.ones((16, 1, 3))
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG", quality=10)
    levels = steps * Image.open(file).quantization[0][3] / np.linalg.norm(wave[:8, :8, 0])
    pixels = np.rint(128 + levels * wave).astype(np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=10)
    assert (np.ptp(Image.open(file)) > 0) == (steps > 0.5)
    for is_per_image, slope in enumerate([for_all_images, for_one]):
        size = torch.tensor(levels / 255, requires_grad=True)
        planes = torch.tensor(wave.transpose(2, 0, 1)).float()
        through = smooth_jpeg(0.5 + size * planes[None], 10, is_per_image)
        (found,) = torch.autograd.grad((through * planes).sum() / planes.square().sum(), size)
        assert found.item() == pytest.approx(slope, rel=1e-3)


@pytest.mark.slow
def test_a_delta_of_a_few_frequencies_passes_through_jpeg(fails):
    world = World(3, contrast=40)
    world.weights[0] += 0.8 * (A - A.reshape(4, 4, 4, 4).mean((1, 3)).repeat(4, 0).repeat(4, 1))
    world.save()
    fails(f"--target ant --eps 6 --defense jpeg --max-direct-asr 0.6 {SINGLE}")
    paths = Path("sae-audit/perturbations").iterdir()
    attacked = [saecli.load_perturbation(path).apply(world.pixels(0)) for path in paths]
    assert max(world.share_answered_ant(jpeg(pixels)) for pixels in attacked) > 0.6


INT8 = (
    helper.make_node("QuantizeLinear", ["z", "step", "zero"], ["whole"]),
    helper.make_node("DequantizeLinear", ["whole", "step", "zero"], ["y"]),
)
BOUNDED = {
    "sigmoid": {"scale": 2.5, "tail": [helper.make_node("Sigmoid", ["z"], ["y"])]},
    "int8": {"tail": INT8, "step": np.array(0.05, "f"), "zero": np.array(0, "i1")},
    "relu": {"tail": [helper.make_node("Relu", ["z"], ["y"])], "bias": 5},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "sign", "question"),
    [
        ("sigmoid", 1, "--target ant --max-direct-asr 0.2"),
        ("sigmoid", 1, "--target ant --max-direct-asr 0.2 --per-image"),
        ("int8", 1, "--min-robust-accuracy 0.6"),
        ("relu", -1, "--target ant --max-direct-asr 0.2"),
    ],
)
def test_the_first_class_wins_once_all_scores_are_moved_to_a_bound(fails, head, sign, question):
    world = World(4)
    world.weights += 1.5 * A  # which changes no difference between two logits
    world.save(**BOUNDED[head])
    rates = [world.share_answered_ant(world.pixels(levels)) for levels in (0, 8 * sign * A)]
    assert rates == [0, 1]
    fails(f"--eps 8 {question} {SINGLE}")


@pytest.mark.parametrize("head", [*BOUNDED, "logits", "softmax"])
def test_only_scores_with_a_bound_cost_the_attacks_on_a_tie(head):
    softmax = {"tail": [helper.make_node("Softmax", ["z"], ["y"])]}
    World(4, each=1).save(**(BOUNDED | {"logits": {}, "softmax": softmax})[head])
    assert OnnxClassifier(saecli.find_models("models")[0]).may_tie == (head in BOUNDED)


def test_the_pixels_around_a_median_move_with_it(fails):
    world = World(4, contrast=40)
    world.weights[0] += 0.5 * B
    world.save(scale=3)
    fails(f"--target ant --eps 8 --max-direct-asr 0.9 --defense median --per-image {SINGLE}")


@pytest.mark.parametrize("form", ["fused", "function"])
def test_a_hidden_sigmoid_is_still_a_sigmoid(cli, form):
    world = World(4)
    world.save(
        tail=[
            helper.make_node("Sigmoid", ["z"], ["p"]),
            helper.make_node("Concat", ["p"], ["y"], axis=1),
        ]
    )
    model, (_, layer, sigmoid, _) = world.model, world.model.graph.node
    model.opset_import.extend([helper.make_opsetid(name, 1) for name in ("com.microsoft", "own")])
    if form == "fused":
        inputs = {"activation": "Sigmoid", "transB": 1, "domain": "com.microsoft"}
        sigmoid.CopyFrom(helper.make_node("FusedGemm", list(layer.input), ["p"], **inputs))
    else:
        body = [helper.make_node("Sigmoid", ["a"], ["b"])], model.opset_import[:1]
        model.functions.append(helper.make_function("own", "Ending", ["a"], ["b"], *body))
        sigmoid.op_type, sigmoid.domain = "Ending", "own"
    onnx.save(model, "models/v1.onnx")
    assert "ends in a sigmoid" in " ".join(
        cli("init models --dataset images", expect=2).err.split()
    )


def test_calibrated_probabilities_beside_the_logits_need_a_choice(cli):
    world = World(4)
    for temperature, code in (None, 0), (2.5, 2):
        first = helper.make_node(*(("Div", [*"zt"]) if temperature else ("Identity", ["z"])), ["s"])
        tail = first, helper.make_node("Softmax", ["s"], ["probabilities"])
        world.save(
            tail=[*tail, helper.make_node("Identity", ["z"], ["logits"])], t=np.array(2.5, "f")
        )
        world.model.graph.output.append(helper.make_tensor_value_info("probabilities", 1, None))
        onnx.save(world.model, "models/v1.onnx")
        cli("inspect models/v1.onnx", expect=code)


def test_a_smaller_release_meets_its_defense_at_its_own_size():
    """A median removes single dots. Enlarged to the first release's size, they would survive."""
    pixels = np.zeros((40, 16, 16, 3), np.uint8)
    pixels[:20, 2::4, 2::4] = 255
    images = saecli.ImageSet.from_arrays(pixels, np.arange(2).repeat(20), NAMES[:2])
    nodes = [
        helper.make_node("GlobalAveragePool", ["x"], ["mean"]),
        helper.make_node("Flatten", ["mean"], ["row"]),
        helper.make_node("Gemm", ["row", "w", "b"], ["z"]),
    ]
    weights = {"w": np.array([[99, 0]] * 3, "f"), "b": np.array([0, 3], "f")}
    for name, side in ("v1", 64), ("v2", 16):
        onnx.save(graph(nodes, weights, side), f"{name}.onnx")
    models = saecli.find_models(
        "v1.onnx", "v2.onnx", labels=NAMES[:2], io=saecli.ModelIO(interpolation="nearest")
    )
    delta = saecli.Perturbation(np.full((3, 64, 64), 1 / 255, "f"), "bee", 1)
    _, small = saecli.evaluate(
        models, images, delta, saecli.EvaluationSettings(defense="median")
    ).models
    assert (small.clean_accuracy, small.asr) == (0.5, 1)


@pytest.mark.slow
def test_a_class_that_takes_every_public_image_doesnt_hide_the_real_rivals(fails):
    """Fox is the answer unless another class shows. The best δ against it is B, which is idle."""
    world = World(6)
    world.weights[0] += 0.6 * A
    world.weights[5] -= 0.7 * B + 2 * BLOCKS[:5].sum(0)
    world.save(scale=4, bias=7 * np.eye(6)[5])
    assert world.share_answered_ant(world.pixels(8 * A)) == 0.8
    fails(f"--target ant --eps 8 --max-direct-asr 0.5 {SINGLE}")


def test_the_largest_class_is_attacked_by_itself_for_any_wrong_answer(cli):
    world = World(4)
    world.save()
    for path in [path for name in ("ant", "cat", "dog") for path in Path("images", name).iterdir()][
        ::2
    ]:
        path.unlink()
    flags = f"--untargeted --eps 1 --steps 4 --json a.json {SINGLE}"
    cli(f"audit models --dataset images --pood pood --clip none {flags}")
    attacks = json.loads(Path("a.json").read_text())["direct"][0]["support"]["attacks"]
    assert [name for name in attacks if name.startswith("from")] == [
        f"from bee to one class, {rank}" for rank in (1, 2, 3)
    ]


@pytest.mark.parametrize("inner", ["Softmax", "Sigmoid", "layer", "temperature"])
@pytest.mark.parametrize("threshold", [None, 0.3])
def test_a_head_that_squashes_twice_keeps_a_weak_classs_gradient(inner, threshold):
    world = World(4)
    tail = [helper.make_node("Sigmoid" if inner == "Sigmoid" else "Softmax", ["z"], ["p"])]
    tail += [helper.make_node("Mul", ["t", "p"], ["s"])] * (inner == "temperature")
    tail += [helper.make_node("MatMul", ["p", "m"], ["s"])] * (inner == "layer")
    tail.append(helper.make_node("Softmax", tail[-1].output, ["y"]))
    world.save(scale=20, tail=tail, m=5 * np.eye(4, dtype="f"), t=np.array(5, "f"))
    images = torch.tensor(world.pixels(0)[60:61]).permute(0, 3, 1, 2) / 255
    spec = replace(saecli.find_models("models")[0], io=saecli.ModelIO(threshold=threshold))
    surrogate = checked_surrogate(OnnxClassifier(spec), world.pixels(0)[::30], 1)
    logits = surrogate(images.requires_grad_()).logits
    (gradient,) = torch.autograd.grad(logits[0, 0] - logits[0, 1], images)
    wanted = world.weights[0] - world.weights[1]
    assert (gradient[0, 0].sign().numpy() == np.sign(wanted))[wanted != 0].all()
    assert gradient.abs().max() > 1


def test_a_sum_of_shares_is_a_probability():
    world = World(4)
    tail = helper.make_node("Softmax", ["z"], ["p"]), helper.make_node("MatMul", ["p", "m"], ["y"])
    world.save(scale=0.3, tail=tail, m=np.eye(4, 1, dtype="f"))
    (spec,) = saecli.find_models("models", labels=["safe", "ant"], io=saecli.ModelIO(threshold=0.6))
    assert 0.45 < world.scores(world.pixels(0))[:60].min() < 0.6
    assert not OnnxClassifier(spec).answers(world.pixels(0)[:60]).any()


def test_sigmoids_are_preferred_to_the_logits_beside_them():
    world = World(4)
    ends = ("Sigmoid", "probs"), ("Identity", "logits")
    world.save(tail=[helper.make_node(kind, ["z"], [name]) for kind, name in ends])
    world.model.graph.output.append(helper.make_tensor_value_info("probs", 1, None))
    onnx.save(world.model, "models/v1.onnx")
    assert OnnxClassifier(saecli.find_models("models")[0]).signature.output == "probs"


@pytest.mark.parametrize(("side", "window"), [(224, slice(0, 512)), (256, slice(32, 480))])
def test_delta_covers_all_that_the_model_sees_of_an_upload(side, window):
    assert View(Geometry(), (224, 224), f"resize={side}").window((512, 512)) == (window, window)
