"""A retrained graph's weights, back in the module. onnxruntime gives the right scores."""

import copy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import torchvision
from torch import nn

import saecli
from saecli.models.classifier import OnnxClassifier
from saecli.models.growing import with_more_classes
from saecli.models.spec import ModelSpec
from saecli.models.weights import trainable_weights, with_new_weights
from tests.support import toy

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
SIDE = 32
IMAGES = torch.rand(4, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(1))


class Normalise(nn.Module):
    def forward(self, images):
        return (images - torch.tensor(toy.IMAGENET["mean"]).view(3, 1, 1)) / 0.25


NORMALISE = Normalise()


def small(classes=5, activation=nn.ReLU):
    """One BatchNorm follows a layer with a bias, one a layer without, and one no layer."""
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), activation()),
        *(nn.Conv2d(8, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), activation(), nn.BatchNorm2d(8)),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, classes)),
    )


def vit(classes=5):
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = ViTConfig(**sizes, intermediate_size=64, image_size=SIDE, patch_size=8)
    config.num_labels = classes
    return ViTForImageClassification(config)


NETWORKS = {
    "small": small,
    "resnet18": lambda n=5: timm.create_model("resnet18", num_classes=n),
    "mobilenetv3": lambda n=5: timm.create_model("mobilenetv3_small_050", num_classes=n),
    "convnext": lambda n=5: timm.create_model("convnext_atto", num_classes=n, depths=(1, 1, 2, 1)),
    "shufflenet": lambda n=5: torchvision.models.shufflenet_v2_x0_5(num_classes=n),
    "vit": vit,
}


def trained(build, seed=0):
    """No two of its tensors are alike, and its statistics are those of some images."""
    torch.manual_seed(seed)
    module = build()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
        for norm in module.modules():
            norm.momentum = 1.0
        module(NORMALISE(torch.rand(16, 3, SIDE, SIDE)))
    return module.eval()


class Scores(nn.Module):
    def __init__(self, module, normalises):
        super().__init__()
        self.module, self.normalises = module, normalises

    def forward(self, images):
        scores = self.module(NORMALISE(images) if self.normalises else images)
        return getattr(scores, "logits", scores)


def retrained(module, normalises=True, added=(), **exporting):
    """Exports it, and then moves every weight."""
    wrapped = Scores(module, normalises).eval()
    torch.onnx.export(wrapped, (IMAGES[:1],), "m.onnx", **{"dynamo": False} | exporting)
    spec = ModelSpec(Path("m.onnx"), toy.NAMES[:5])
    if added:
        onnx.save(with_more_classes(OnnxClassifier(spec), added), "m.onnx")
    model, random = OnnxClassifier(ModelSpec(spec.path)), np.random.RandomState(0)
    moved = {
        name: own + (0.1 * np.abs(own) + 0.02 * (own.ndim < 2)) * random.standard_normal(own.shape)
        for name, own in trainable_weights(model).items()
    }
    onnx.save(with_new_weights(model, moved), "new.onnx")
    return "new.onnx"


def assert_same_scores(path, module, normalises=True):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    expected = np.concatenate([session.run(None, {name: own[None].numpy()})[0] for own in IMAGES])
    with torch.no_grad():
        scores = Scores(module, normalises)(IMAGES).numpy()
    np.testing.assert_allclose(scores, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [
        ("small", False),
        *(pytest.param(name, False, marks=pytest.mark.slow) for name in [*NETWORKS][1:]),
        *(
            pytest.param(name, True, marks=pytest.mark.slow)
            for name in ("small", "convnext", "vit")
        ),
    ],
)
def test_an_update_loads_strictly_into_the_teams_own_class(name, dynamo):
    module = trained(NETWORKS[name])
    before = copy.deepcopy(module.state_dict())
    path = retrained(module, added=["fox", "owl"], dynamo=dynamo)
    new, own = saecli.to_torch(path, module), NETWORKS[name](7).eval()
    own.load_state_dict(new.state_dict())
    assert_same_scores(path, own)
    assert repr(new).count("out_features=7") == 1
    assert name != "vit" or new.config.num_labels == 7
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("place", ["in the graph", "in the module", "before the graph"])
@pytest.mark.parametrize("folds", [True, False])
def test_wherever_it_normalises_and_whether_or_not_batch_norm_is_folded(place, folds):
    module, normalises = trained(small), place == "in the graph"
    module = nn.Sequential(NORMALISE, module) if place == "in the module" else module
    path = retrained(module, normalises, do_constant_folding=folds)
    norms = [node.op_type for node in onnx.load(path).graph.node].count("BatchNormalization")
    assert norms == (1 if folds else 3)
    assert_same_scores(path, saecli.to_torch(path, module), normalises)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "vit"])
def test_equal_tensors_that_the_exporter_has_merged(name):
    module = NETWORKS[name]().eval()
    path = retrained(module)
    assert_same_scores(path, saecli.to_torch(path, module))


def test_another_module_is_refused():
    module = trained(small)
    path = retrained(module)
    with pytest.raises(saecli.InputError, match=r"isn't the module.*3\.weight.* other values"):
        saecli.to_torch(path, trained(small, seed=1))
    with pytest.raises(saecli.InputError, match="Every weight found its place"):
        saecli.to_torch(path, trained(lambda: small(activation=nn.GELU)))
    with pytest.raises(saecli.InputError, match=r"no place for module\.6\.weight"):
        saecli.to_torch(path, nn.Sequential(*module[:6], *module[7:]))


@pytest.mark.slow
def test_training_can_go_on_from_an_update_without_a_jolt():
    torch.manual_seed(0)
    module, train, test = small(), toy.images(60), toy.images(30, seed=1)
    images = torch.tensor(toy.pixels_of(train)).permute(0, 3, 1, 2) / 255
    labels, optimiser = torch.tensor(train.labels), torch.optim.Adam(module.parameters(), 0.02)
    for _ in range(80):
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(images[labels < 5]), labels[labels < 5]).backward()
        optimiser.step()
    torch.onnx.export(module.eval(), (images[:1],), "v1.onnx", dynamo=False)
    models, attack = saecli.find_models("v1.onnx", labels=toy.NAMES[:5]), saecli.AttackSettings()
    settings = saecli.HardenSettings(steps=200)
    path = saecli.update(models, train, test, None, attack, "v2.onnx", settings).path

    def jolt(path):
        """How far the batch's own statistics move the scores."""
        new = saecli.to_torch(path, module)
        return float((new(images) - new.train()(images)).detach().std())

    bare = onnx.load(path)
    for tensor in bare.graph.initializer:
        tensor.ClearField("doc_string")
    onnx.save(bare, "bare.onnx")
    assert jolt(path) < jolt("bare.onnx") / 5


@pytest.mark.parametrize("whole", [True, False])
def test_inspect_says_how_to_export_a_checkpoint(cli, whole):
    torch.save(small() if whole else {"model": small().state_dict(), "epoch": 3}, "v1.pt")
    toy.write_folders(toy.images(1), "images")
    for command in "inspect v1.pt", "init v1.pt --dataset images":
        assert "saecli.from_torch" in cli(command, expect=2).err


def test_a_batchnorm_that_the_graph_keeps_gets_the_graphs_statistics():
    """An earlier call has given the module others, for further training."""
    module = trained(small)
    path = retrained(module)
    module[6].running_mean += 1
    assert_same_scores(path, saecli.to_torch(path, module))


def test_a_configuration_gets_the_new_classes_by_name():
    module = trained(small)
    module.config = SimpleNamespace(id2label=dict(enumerate("abcde")), label2id={"a": 0})
    path = retrained(module, added=["fox"])
    toy.write_labels("labels.txt", [*"abcde", "fox"])
    config = saecli.to_torch(path, module).config
    assert (config.id2label[5], config.label2id["fox"]) == ("fox", 5)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_group_norm_comes_back(dynamo):
    def build():
        first = nn.Conv2d(3, 8, 3, 2), nn.GroupNorm(2, 8), nn.ReLU()
        second = nn.Conv2d(8, 8, 3, 2), nn.GroupNorm(2, 8), nn.ReLU()
        return nn.Sequential(
            *first, *second, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
        )

    module = trained(build)
    path = retrained(module, dynamo=dynamo)
    new = saecli.to_torch(path, module)
    assert_same_scores(path, new)
    assert not torch.equal(new[1].weight, module[1].weight)
