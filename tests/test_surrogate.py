"""The traced surrogate, on graphs that are awkward for it."""

import functools
from contextlib import nullcontext

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import helper
from torch import nn

from saecli import AttackSettings, InputError, ModelIO, attack, find_models
from saecli.attacks.passes import Network
from saecli.models.classifier import OnnxClassifier
from saecli.models.graph_search import find_logits, find_stages
from saecli.models.soft_gradients import SoftGradients
from saecli.models.surrogate import Surrogate, Unattackable
from saecli.models.surrogate_checks import checked_surrogate
from tests.support import toy
from tests.support.graphs import graph, normal

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


def run(path="m.onnx", out=None, feeding=None, **settings):
    given = {"target": "bicycle", "method": "sae-plus", "clip": "none", "steps": 20} | settings
    model = find_models(path, labels=toy.NAMES, io=feeding)[0]
    return attack(model, toy.pood(), AttackSettings(**given), device="cpu", out=out)


def test_a_model_that_turns_maps_into_tokens():
    nodes = [
        helper.make_node("Conv", ["x", "k"], ["maps"], strides=[4, 4], kernel_shape=[4, 4]),
        helper.make_node("Reshape", ["maps", "shape"], ["flat"]),
        helper.make_node("Transpose", ["flat"], ["tokens"], perm=[0, 2, 1]),
        helper.make_node("MatMul", ["tokens", "w"], ["each"]),
        helper.make_node("ReduceMean", ["each"], ["z"], axes=[1], keepdims=0),
    ]
    weights = {"k": normal(8, 3, 4, 4), "shape": np.array([-1, 8, 16]), "w": normal(8, 6)}
    onnx.save(graph(nodes, weights), "m.onnx")
    # The model is linear, so the best δ is the sign of its gradient, in every patch alike.
    found = run(colour_weight=0, augment=False).delta
    assert np.mean(np.sign(found[:, :4, :4]) == np.sign(found[:, 4:8, 4:8])) > 0.9
    assert np.median(np.abs(found)) == pytest.approx(32 / 255)


@pytest.mark.parametrize(
    ("side", "strides", "middle"), [(32, [1, 1, 2, 1, 2, 1], 16), (224, [4, 1, 2, 2, 2, 1], 28)]
)
def test_the_middle_layer_is_a_resnets_second_stage(side, strides, middle):
    nodes = [helper.make_node("Relu", ["x"], ["0"])]
    for n, stride in enumerate(strides):
        nodes.append(helper.make_node("Conv", [f"{n}", "k"], [f"{n + 1}"], strides=[stride] * 2))
    stages = find_stages(graph(nodes, {"k": normal(3, 3, 1, 1)}, side))
    found = stages[(len(stages) - 1) // 2]
    assert side // np.prod(strides[: int(found)]) == middle and strides[int(found)] == 2


@pytest.mark.parametrize("mask", [-np.inf, -1e9])
def test_outputs_that_the_graph_masks_are_left_out(mask):
    toy.model("m.onnx", bias=np.array([0, 0, 0, mask, mask, mask]))
    assert run().sha256 == run(toy.model("three.onnx", 3)).sha256
    with pytest.raises(InputError, match="masks 'snake'"):
        run(target="snake")


def test_a_delta_for_one_output_is_not_kept_for_another():
    model = onnx.load(toy.model("m.onnx"))
    model.graph.node.append(helper.make_node("Neg", ["z"], ["reversed"]))
    model.graph.output.append(helper.make_tensor_value_info("reversed", 1, ["N", 6]))
    onnx.save(model, "m.onnx")
    first, second = (run(out="out", feeding=ModelIO(output=name)) for name in ("z", "reversed"))
    assert first.name != second.name and first.sha256 != second.sha256


@pytest.mark.slow
@pytest.mark.parametrize("gradients", [nullcontext, SoftGradients])
def test_a_network_with_slices_and_pools_is_compiled_whole(monkeypatch, gradients):
    class Shortcut(nn.Module):
        def forward(self, x):
            return x[:, :, ::2, ::2].flip(3).flatten(1)

    # Without fullgraph, torch would run it uncompiled and say nothing.
    whole = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", whole)
    layers = nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2), Shortcut(), nn.Linear(16, 6)
    surrogate = Surrogate(exported(nn.Sequential(*layers), 16), (16, 16), 2)
    images, found = torch.rand(2, 3, 16, 16, requires_grad=True), []
    for compiles in False, True:
        surrogate.move_to(torch.device("cpu"), compiles)
        with gradients():
            logits = surrogate(images).logits
        found.append((logits, *torch.autograd.grad(logits[:, 0].sum(), images)))
    torch.testing.assert_close(*found)


@pytest.mark.slow
def test_compiling_changes_nothing(monkeypatch):
    # This backend builds the same backward pass, without needing a C++ compiler.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    toy.model("m.onnx")
    np.testing.assert_allclose(run(compile=True).delta, run().delta, atol=1e-5)


def exported(module, side=32, **how):
    torch.onnx.export(module.eval(), (torch.rand(1, 3, side, side),), "m.onnx", dynamo=False, **how)
    return OnnxClassifier(find_models("m.onnx")[0])


def convnet(pool, width=4, classes=3):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), pool, nn.Flatten(), nn.Linear(width, classes)
    return nn.Sequential(*layers)


def test_global_pooling_is_rebuilt_for_another_size():
    module, images = convnet(nn.AdaptiveAvgPool2d(1)), torch.rand(2, 3, 20, 12)
    found = Surrogate(exported(module), (20, 12), 2)(images).logits
    torch.testing.assert_close(found, module(images))


class Rows(nn.Module):
    def forward(self, maps):
        return maps.reshape(-1, 1024)


@pytest.mark.parametrize("side", [16, 64])
@pytest.mark.parametrize("layer", [nn.Identity(), Rows()])
def test_a_graph_that_is_tied_to_its_size_is_refused_another(layer, side):
    with pytest.raises(Unattackable):
        Surrogate(exported(convnet(layer, 1024)), (side, side), 2)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid()])
def test_a_binary_head_gives_its_one_logit(ending):
    module, pixels = convnet(nn.Identity(), 256, 1), toy.pixels_of(toy.images(1))
    surrogate = checked_surrogate(exported(nn.Sequential(module, ending), 16), pixels, 6)
    images = torch.rand(2, 3, 16, 16)
    torch.testing.assert_close(surrogate(images).logits, module(images))


class Prompted(nn.Module):
    """As in L2P, an encoder's summary of the image picks prompts from a pool by their keys."""

    def __init__(self, pick):
        super().__init__()
        self.pick, self.patches = pick, nn.Conv2d(3, 16, 4, 4)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
        self.keys, self.pool = (
            nn.Parameter(torch.randn(5, 16)),
            nn.Parameter(torch.randn(5, 2, 16) / 4),
        )
        self.head = nn.Linear(16, 6, bias=False)

    def forward(self, images):
        tokens = self.patches(8 * (images - 0.5)).flatten(2).transpose(1, 2)
        query = F.normalize(self.encoder(tokens)[:, 0])
        prompts = self.pick(query @ F.normalize(self.keys).T, self.pool)
        return self.head(self.encoder(torch.cat([prompts, tokens], 1)).mean(1))


PICKS = {
    "top two": lambda scores, pool: pool[scores.topk(2).indices].flatten(1, 2),
    "best": lambda scores, pool: pool[scores.argmax(1).int()],
    "one-hot": lambda scores, pool: (
        F.one_hot(scores.argmax(1), 5).float() @ pool.flatten(1)
    ).unflatten(1, (2, 16)),
}


@pytest.mark.parametrize("pick", PICKS)
def test_a_model_that_picks_prompts_is_attacked(pick):
    torch.manual_seed(0)
    model = exported(module := Prompted(PICKS[pick]), 16)
    images = torch.rand(8, 3, 16, 16, requires_grad=True)
    ours, theirs = Surrogate(model, (16, 16), 8)(images).logits, module(images)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(own.sum(), images)[0] for own in (ours, theirs))
    )
    unseen = torch.tensor(toy.pixels_of(toy.images())).permute(0, 3, 1, 2) / 255
    before, after = (
        (module(own).argmax(1) == toy.TARGET).float().mean()
        for own in (unseen, (unseen + torch.tensor(run(augment=False).delta)).clamp(0, 1))
    )
    assert before < 0.5 and after > 0.9


def test_a_place_that_is_used_as_a_number_hides_the_gradient():
    def pick(scores, pool):
        return pool[:1] + scores.argmax(1).float()

    with pytest.raises(Unattackable, match="no useful gradient passes ArgMax"):
        Surrogate(exported(Prompted(pick), 16), (16, 16), 1)


def test_curvature_doesnt_get_an_exact_gradient_refused():
    # On a flat grey, any step raises the first class's score by more than its slope lowers it.
    nodes = [
        helper.make_node("Flatten", ["x"], ["row"]),
        helper.make_node("Sub", ["row", "grey"], ["grain"]),
        helper.make_node("Mul", ["grain", "grain"], ["squares"]),
        helper.make_node("Gemm", ["squares", "steep", "lead"], ["curve"]),
        helper.make_node("Gemm", ["grain", "w", "curve"], ["z"]),
    ]
    weights = {"grey": np.array(128 / 255, "f"), "w": normal(768, 2), "lead": np.array([1, 0], "f")}
    onnx.save(
        graph(nodes, weights | {"steep": np.tile(np.array([1e3, 0], "f"), (768, 1))}), "m.onnx"
    )
    checked_surrogate(
        OnnxClassifier(find_models("m.onnx")[0]), np.full((4, 16, 16, 3), 128, "B"), 4
    )


def test_an_operator_that_onnx_defines_by_others_is_rebuilt_from_them():
    nodes = [
        helper.make_node("Flatten", ["x"], ["row"]),
        helper.make_node("Shrink", ["row"], ["shrunk"], bias=0.2, lambd=0.2),
        helper.make_node("MatMul", ["shrunk", "w"], ["z"]),
    ]
    onnx.save(graph(nodes, {"w": normal(768, 6)}, opset=18), "m.onnx")
    images = torch.rand(2, 3, 16, 16)
    found = Surrogate(OnnxClassifier(find_models("m.onnx")[0]), (16, 16), 2)(images).logits
    expected = F.softshrink(images.flatten(1), 0.2) @ torch.tensor(normal(768, 6))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_weight_in_a_constant_node_can_be_replaced():
    nodes = [
        helper.make_node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(normal(768, 6))),
        helper.make_node("Flatten", ["x"], ["row"]),
        helper.make_node("MatMul", ["row", "w"], ["z"]),
    ]
    onnx.save(graph(nodes, {}), "m.onnx")
    model, images = OnnxClassifier(find_models("m.onnx")[0]), torch.ones(1, 3, 16, 16)
    assert Surrogate(model, (16, 16), 1, {"w": torch.ones(768, 6)})(images).logits.eq(768).all()


def test_a_sigmoid_that_was_fused_into_the_head_is_still_removed():
    fused = {"domain": "com.microsoft", "activation": "Sigmoid"}
    nodes = [
        helper.make_node("Flatten", ["x"], ["row"]),
        helper.make_node("FusedGemm", ["row", "w", "b"], ["z"], **fused),
    ]
    proto = graph(nodes, {"w": np.ones((768, 2), "f"), "b": np.zeros(2, "f")})
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(proto, "m.onnx")
    surrogate = Surrogate(OnnxClassifier(find_models("m.onnx")[0]), (16, 16), 1)
    assert surrogate.removed == find_logits(proto.graph, "z")[1] == "Sigmoid"
    assert surrogate(torch.ones(1, 3, 16, 16)).logits.eq(768).all()


def wide_network(offset=0, groups=1):
    """The offset is added to a map and taken off again, which costs bfloat16 all its digits."""
    torch.manual_seed(0)
    first, second = nn.Conv2d(3, 128, 3, 2, 1), nn.Conv2d(128, 256, 3, 2, 1, groups=groups)
    last = nn.Linear(1024, 6)
    with torch.no_grad():
        second.bias += offset
        last.bias -= offset * last.weight.sum(1)
    return exported(nn.Sequential(first, nn.ReLU(), second, nn.Flatten(), last), 8)


@pytest.mark.parametrize(
    ("changes", "bears"), [({}, True), ({"offset": 100}, False), ({"groups": 2}, False)]
)
def test_bfloat16_is_only_for_a_network_that_gains_by_it_and_keeps_its_logits(
    monkeypatch, changes, bears
):
    monkeypatch.setattr("saecli.models.surrogate.has_bfloat16", lambda device: True)
    pixels = np.random.RandomState(0).randint(0, 256, (16, 8, 8, 3), np.uint8)
    surrogate = checked_surrogate(wide_network(**changes), pixels, 16)
    assert surrogate.bears_bfloat16 == bears
    images = torch.rand(4, 3, 8, 8, requires_grad=True)

    def gradient(logits_of):
        return torch.autograd.grad(logits_of(images)[:, 0].sum(), images)[0]

    def in_float32(images):
        return surrogate(images).logits

    assert torch.equal(gradient(Network(surrogate).logits), gradient(in_float32))
    soft = gradient(Network(surrogate, is_soft=True).logits)
    with SoftGradients():
        whole = gradient(in_float32)
    assert torch.equal(soft, whole) != bears
    assert (soft - whole).norm() < 0.02 * whole.norm()


@pytest.mark.parametrize(("exact", "precision"), [(False, "bfloat16"), (True, "float32")])
def test_a_perturbation_records_its_precision(monkeypatch, exact, precision):
    monkeypatch.setattr("saecli.models.surrogate.has_bfloat16", lambda device: True)
    wide_network()
    settings = AttackSettings(
        method="soft-uap", target="bicycle", steps=2, options={"exact": exact}
    )
    made = attack(find_models("m.onnx", labels=toy.NAMES)[0], toy.pood(), settings, device="cpu")
    assert made.provenance["precision"] == precision
