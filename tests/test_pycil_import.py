import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from cil_export.networks.classifier import CIFAR_STATISTICS
from cil_export.pycil import PyCilCheckpoint, rebuild
from saecli import InputError, find_models
from saecli.models.classifier import OnnxClassifier
from tests.support import toy
from tests.support.exporting import export_quickly
from tests.support.pycil import Net, as_if_trained, large_resnet

MEAN, STD = (torch.tensor(values).view(3, 1, 1) for values in CIFAR_STATISTICS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def saved(content, name="model.pkl"):
    Path(name).parent.mkdir(exist_ok=True)
    torch.save(content, name)
    return Path(name)


def save_net(net, name="model.pkl"):
    return saved({"tasks": len(net.sizes) - 1, "model_state_dict": net.state_dict()}, name)


def assert_same_logits(net, path, side=32):
    images = torch.rand(2, 3, side, side)
    ours = rebuild(PyCilCheckpoint(path), CIFAR_STATISTICS, net.sizes, 10, side)(images).logits
    torch.testing.assert_close(ours, net((images - MEAN) / STD), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sizes", [[4], [4, 2, 3]])
@pytest.mark.parametrize("method", ["icarl", "bic", "podnet", "der", "foster", "memo"])
def test_every_layout_gives_the_original_logits(method, sizes):
    net = as_if_trained(Net(method, sizes))
    assert_same_logits(net, save_net(net))


@pytest.mark.parametrize(
    ("name", "stem", "width"),
    [("resnet18", "old", 512), ("resnet18", 3, 512), ("resnet50", 7, 2048)],
)
def test_large_resnets_with_each_stem(name, stem, width):
    net = as_if_trained(Net("wa", [3], large_resnet(name, stem), width))
    assert_same_logits(net, save_net(net), side=40)


def test_bare_parallel_and_survey_files():
    net = as_if_trained(Net("replay", [4]))
    parallel = {f"module.{key}": value for key, value in net.state_dict().items()}
    survey = {"tasks": 0, "convnet": net.convnet.state_dict(), "fc": net.fc.state_dict()}
    for content in (net.state_dict(), parallel, survey | {"test_acc": np.float64(88.1)}):
        assert_same_logits(net, saved(content))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: w.update({"adapter.weight": torch.ones(1)}), "adapter.weight"),
        (lambda w: w.pop("convnet.stage_2.3.bn_a.running_var"), "lacks convnet.stage_2.3.bn_a"),
        (lambda w: w.update({"fc.bias": torch.ones(5)}), r"fc.bias is \[5\], not \[4\]"),
        (lambda w: w["fc.weight"].fill_(torch.nan), "NaN"),
    ],
)
def test_weights_that_cant_be_explained_are_refused(change, cause):
    weights = Net("icarl", [4]).state_dict()
    change(weights)
    with pytest.raises(InputError, match=cause):
        rebuild(PyCilCheckpoint(saved(weights)), CIFAR_STATISTICS, [4], 10)


def test_a_checkpoint_never_runs_code(cli):
    class Payload:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    saved({"model_state_dict": Payload()})
    assert "more than plain tensors" in cli("export --from-pycil model.pkl", expect=2).err
    assert not Path("ran").exists()


@pytest.mark.slow
def test_bic_needs_the_task_sizes_and_never_guesses_them(cli):
    net = as_if_trained(Net("bic", [4, 2]))
    save_net(net)
    toy.write_labels("labels.txt")
    command = "export --from-pycil model.pkl --labels labels.txt"
    assert "--increment" in cli(command, expect=2).err
    assert "leave some out" in cli(f"{command} --initial-classes 4 --increment 2").err

    images = torch.rand(3, 3, 32, 32)
    session = onnxruntime.InferenceSession("sae-run/models/model_1.onnx")
    (logits,) = session.run(None, {"images": images.numpy()})
    np.testing.assert_allclose(logits, net((images - MEAN) / STD), atol=1e-4)


def fitted(sizes, images, order):
    """Random features with a least-squares head, which is enough for the toy world."""
    net = as_if_trained(Net("icarl", sizes))
    pixels = torch.from_numpy(images.read(np.arange(len(images)), (32, 32))).permute(0, 3, 1, 2)
    features = net.convnet((pixels / 255 - MEAN) / STD).double()
    wanted = torch.tensor([[images.class_names[n] == c for c in order] for n in images.labels])
    rows = torch.cat([features, torch.ones(len(features), 1)], 1)
    solution = torch.linalg.lstsq(rows, wanted[:, : sum(sizes)].double(), driver="gelsd").solution
    net.fc.weight.copy_(solution[:-1].T)
    net.fc.bias.copy_(solution[-1])
    return net


@pytest.mark.slow
def test_a_folder_is_imported_in_pycils_order_and_checked(cli, monkeypatch):
    export_quickly(monkeypatch)
    flat = np.repeat(np.random.RandomState(0).randint(0, 256, (6, 1, 1, 3)), 20, 0).astype(np.uint8)
    images = toy.ImageSet.from_arrays(
        np.tile(flat, (1, 32, 32, 1)), np.arange(120) // 20, toy.NAMES
    )
    for split in ("train", "test"):
        toy.write_folders(images, f"data/{split}")
    order = [sorted(toy.NAMES)[index] for index in np.random.RandomState(1993).permutation(6)]
    save_net(fitted([3], images.sample(12, 0), order), "saved/icarl_0.pkl")
    forgetful = fitted([3, 3], images.sample(12, 0), order)
    forgetful.fc.bias[:3] -= 99  # as Finetune does
    save_net(forgetful, "saved/icarl_1.pkl")
    command = "export --from-pycil saved --dataset data"

    assert "above chance" in cli(f"{command} --order-seed 1", expect=2).err
    assert "--method der" in cli(f"{command} --method der", expect=2).err
    assert not list(Path().rglob("*.onnx")) and not Path("sae-run").exists()
    assert re.findall(r"[\d.]+%", cli(f"{command} --method icarl").out) == ["100.0%", "50.0%"]
    first, second = map(OnnxClassifier, find_models("sae-run/models"))
    assert (first.classes(), second.classes()) == (tuple(order[:3]), tuple(order))
    assert second.metadata.method == "icarl"
    assert "already holds models" in cli(command, expect=2).err


@pytest.mark.parametrize("prefix", ["_network.", "model._orig_mod.", "module.net.module."])
def test_a_wrappers_prefix_is_passed_over(prefix):
    net = as_if_trained(Net("der", [4, 2]))
    assert_same_logits(net, saved({"state_dict": net.state_dict(prefix=prefix)}))


def test_a_narrow_stem_pools_only_for_imagenet(cli):
    net = as_if_trained(Net("wa", [6], large_resnet("resnet18", 3), 512))
    toy.write_labels("labels.txt")
    assert (
        "--image-size"
        in cli(f"export --from-pycil {save_net(net)} --labels labels.txt", expect=2).err
    )
    for layer in net.modules():
        for name, child in layer.named_children():
            if isinstance(child, torch.nn.MaxPool2d):
                setattr(layer, name, torch.nn.Identity())
    assert_same_logits(net, Path("model.pkl"))
