from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.ndimage import correlate

from saecli import (
    AttackSettings,
    ImageSet,
    Message,
    Progress,
    attack,
    evaluate,
    find_models,
    load_perturbation,
)
from saecli.attacks.baselines.aim import contrast
from saecli.attacks.baselines.cleansheet import build_students
from saecli.attacks.baselines.gaker import feature_loss
from saecli.attacks.generators import blur
from saecli.attacks.networks.trunk import GuidedGenerator, TextGenerator
from saecli.attacks.networks.unet import UNetGenerator
from saecli.demo.demo import PACKAGED_CLIP
from saecli.models.surrogate import Answer
from tests.support import toy
from tests.support.exporting import fake_generators

MINI = {"clip": f"local-dir:{PACKAGED_CLIP}", "trust_clip": True}
SHRUNK = {
    "mifgsm": {},
    "cleansheet": {"width": 0.125, "steps": 60, "batch_size": 8},
    "aim": {"width": 0.125, "steps": 60},
    "gaker": {"width": 0.125, "steps": 60, "batch_size": 8},
    "cgnc": {"width": 0.125, "steps": 60, **MINI},
}


def mixtures():
    """GAKer learns from pairs of POOD images, so their features must differ as classes' do."""
    shares = np.random.RandomState(0).normal(0, 1, (48, 3))
    pixels = 128 + np.einsum("nk,khwc->nhwc", shares, toy.TEMPLATES[:3] - 128)
    names = ("violin", "teapot", "jug")
    return ImageSet.from_arrays(pixels.clip(0, 255).astype(np.uint8), np.arange(48) % 3, names)


def run(method, target="bicycle", out=None, listener=lambda event: None, **more):
    model = find_models(toy.model("m.onnx", 3), labels=toy.NAMES)[0]
    settings = AttackSettings(target=target, method=method, **SHRUNK[method] | more)
    guides = toy.images(8, seed=5) if method in ("aim", "gaker") else None
    pood = mixtures() if method == "gaker" else toy.pood()
    return attack(model, pood, settings, guides=guides, out=out, device="cpu", listener=listener)


@pytest.mark.slow
@pytest.mark.parametrize("method", SHRUNK)
def test_each_beats_the_controls_from_its_file_and_within_its_budget(method):
    made = run(method, out="out")
    found, images = load_perturbation(made.name), toy.images(10, names=toy.NAMES[:3])
    clean = toy.pixels_of(images)
    attacked = found.apply(clean)
    assert 16 < np.abs(attacked.astype(int) - clean).max() <= 32
    assert found.sha256 == made.sha256

    result = evaluate(find_models("m.onnx", labels=toy.NAMES), images, found)
    hits = toy.nearest(attacked, 3)[images.labels != toy.TARGET] == toy.TARGET
    assert result.sasr == pytest.approx(hits.mean())
    assert result.advantage_interval[0] > 0.3
    assert result.per_image == (method != "cleansheet")
    assert not [warning for warning in result.warnings if "cut back" in warning]


def test_mifgsm_takes_its_ten_steps_as_worked_out_by_hand():
    clean = toy.pixels_of(toy.images(2))
    templates = toy.TEMPLATES[:3] / 255
    x, momentum = clean / 255, 0
    for _ in range(10):
        logits = -2 * ((x[:, None] - templates) ** 2).sum((2, 3, 4))
        errors = torch.tensor(logits).softmax(1).numpy() - np.eye(3)[toy.TARGET]
        gradient = np.einsum("nk,khwc->nhwc", errors, templates)
        momentum = momentum + gradient / np.abs(gradient).mean((1, 2, 3), keepdims=True)
        x = (x - 0.8 / 255 * np.sign(momentum)).clip(0, 1)
    assert np.mean(run("mifgsm", eps=8).apply(clean) == np.rint(x * 255)) > 0.99


@pytest.fixture
def no_export(monkeypatch):
    fake_generators(monkeypatch)


@pytest.mark.slow
def test_one_generator_serves_every_target(no_export, monkeypatch):
    events = []
    first, second = (run("gaker", t, steps=2, listener=events.append) for t in ("bicycle", "road"))
    assert events.count(Progress("Attacking", 2, 2)) == 1
    assert first.provenance["history"] == second.provenance["history"]
    assert first.sha256 != second.sha256
    monkeypatch.setenv("SAECLI_CACHE", "m.onnx/unwritable")
    assert run("gaker", "road", steps=2).sha256 == second.sha256


@pytest.mark.slow
def test_a_generator_doesnt_depend_on_the_targets_before_it(cli, audit, no_export):
    command = "attack --model models --pood pood --method aim --steps 2 --width 0.1 --target"
    cli(f"{command} all --out both")
    cli(f"{command} bicycle --out alone.onnx")
    (second,) = Path("both").glob("*bicycle*")
    assert load_perturbation(second).sha256 == load_perturbation("alone.onnx").sha256


@pytest.mark.slow
def test_an_interrupted_training_of_networks_resumes_to_the_same_trigger(monkeypatch, no_export):
    def interrupt(event):
        if isinstance(event, Progress) and (event.job, event.done) == ("Attacking", 2):
            raise KeyboardInterrupt

    monkeypatch.setattr("saecli.attacks.loop.SECONDS_BETWEEN_SAVES", 0)
    with pytest.raises(KeyboardInterrupt):
        run("cleansheet", steps=4, out="t.onnx", listener=interrupt)
    events = []
    resumed = run("cleansheet", steps=4, out="t.onnx", listener=events.append)
    assert Message("Resuming after step 2.") in events
    assert resumed.sha256 == run("cleansheet", steps=4).sha256


def test_aims_and_gakers_losses_follow_their_formulas():
    z, k = torch.randn(3, 1, 4), torch.randn(3, 1, 9)
    z[1] = z[0] + 0.05  # 0.1 away, so inside the margin of 0.2
    cosines = F.normalize(k[:, 0]) @ F.normalize(k[:, 0]).T
    expected = ((z[0] - z[2]) ** 2).sum() / 2 + 0.1**2 / 2 + cosines[0, 1] - cosines[0, 2]
    found = contrast(
        *(Answer(logits, None, (middle,)) for logits, middle in zip(z, k, strict=True))
    )
    assert found.item() == pytest.approx(expected.item(), abs=1e-5)
    expected = 1 - cosines[0, 2] + (1 - cosines[1, 2]) / 2
    assert feature_loss(*k).item() == pytest.approx(expected.item(), abs=1e-5)


def test_the_blur_is_a_unit_gaussian_with_zero_padding():
    images, kernel = (
        torch.rand(1, 3, 5, 7),
        np.exp(-np.array([[2, 1, 2], [1, 0, 1], [2, 1, 2]]) / 2),
    )
    expected = correlate(images.numpy(), kernel[None, None] / kernel.sum(), mode="constant")
    np.testing.assert_allclose(blur(images), expected, atol=1e-6)


@pytest.mark.parametrize("size", [(32, 32), (224, 224), (30, 45)])
def test_full_width_generators_take_any_size(size):
    with torch.device("meta"):
        images = torch.rand(2, 3, *size)
        for generator, condition in (
            (GuidedGenerator(1, 32), images),
            (TextGenerator(1, 32, 512), torch.rand(2, 512)),
            (UNetGenerator(1, 32, 64), torch.rand(2, 64)),
        ):
            assert generator(images, condition).shape == images.shape


def test_full_width_networks_have_their_published_sizes():
    def weights(module):
        return sum(parameter.numel() for parameter in module.parameters())

    with torch.device("meta"):
        resnet, _, mobilenet = build_students(1000, (224, 224), 1)
        vgg, trunk = build_students(10, (32, 32), 1)[1], GuidedGenerator(1, 32).trunk
    # torchvision's documentation, and VGG-16 with BatchNorm as it is used on CIFAR-10.
    assert [*map(weights, (resnet, mobilenet, vgg))] == [11_689_512, 3_504_872, 14_728_266]
    convolutions = 2 * 3 * 64 * 49 + 3 + 2 * 9 * (64 * 128 + 128 * 256) + 12 * 9 * 256**2
    norms = sum(3 * 128 * 9 + 128 + 2 * (128 * 9 + 1) * c for c in [64, 128] * 2 + [256] * 13)
    assert weights(trunk) == convolutions + norms


def test_univintruder_never_needs_the_models_weights(cli, audit):
    flags = f"--method univintruder --clip {MINI['clip']} --trust-clip --steps 3 --target bicycle"
    toy.model("label-only.onnx", ending="ArgMax")
    for model in ("models/v1", "label-only"):
        given = f"--model {model}.onnx --labels models/labels.txt --pood pood"
        cli(f"attack {given} {flags} --out {Path(model).name}.safetensors")
    found = [load_perturbation(f"{name}.safetensors") for name in ("v1", "label-only")]
    assert found[0].sha256 == found[1].sha256
    assert "surrogate_sha256" not in found[0].provenance


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--method cgnc --clip none", "needs CLIP"),
        ("--method aim --out d.safetensors", "must end in .onnx"),
        ("--method mifgsm --out d.onnx", "must end in .safetensors"),
        ("--method aim --sigma 0.5", "--sigma has no effect"),
        ("--method mifgsm --no-filter", "--no-filter has no effect"),
        ("--clip none --width 0.5", "--width has no effect"),
        ("--method mifgsm --guides images", "--guides has no effect"),
        ("--method aim --guides pood", "not among the classes"),
        ("--method aim --guides pood/violin --target palm_tree", "a folder for each"),
    ],
)
def test_mistakes_are_named(cli, audit, flags, cause):
    command = f"attack --model models --pood pood --target bicycle {flags}"
    assert cause in cli(command, expect=2).err
