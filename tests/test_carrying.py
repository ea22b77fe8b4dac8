"""Attacks must follow into a release that is built differently from the one that they read."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

import saecli
from saecli import AttackSettings, ImageSet
from saecli.models.contest import Contest
from tests.support.graphs import graph

SIDE, NAMES = 32, ("dark", "bright")


def release(path, grain):
    """It tells dark from bright. With `grain`, it also reads a pattern of single pixels."""
    pattern = np.random.RandomState(0).permutation(np.tile([-1.0, 1], 3 * SIDE**2 // 2))
    weights = 40 * (1 + grain * pattern) / len(pattern)
    constants = {"w": np.stack([-weights, weights], 1), "b": np.array([20, -20])}
    nodes = [
        helper.make_node("Flatten", ["x"], ["row"]),
        helper.make_node("Gemm", ["row", "w", "b"], ["z"]),
    ]
    onnx.save(graph(nodes, {k: v.astype("f") for k, v in constants.items()}, SIDE), path)


@pytest.fixture
def models():
    release("v1.onnx", grain=3)
    release("v2.onnx", grain=0)
    io = saecli.ModelIO(problem_type="single-label", scale=1)
    return saecli.find_models("v1.onnx", "v2.onnx", labels=NAMES, io=io)


@pytest.fixture
def images():
    """Four levels from the boundary, so ε 8 fools v2 only if most pixels move the same way."""
    labels = np.arange(64) % 2
    noise = np.random.RandomState(1).randint(-9, 10, (64, SIDE, SIDE, 3))
    pixels = (noise + np.array([123, 132])[labels, None, None, None]).astype(np.uint8)
    return ImageSet.from_arrays(pixels, labels, NAMES)


def attack(models, images, method, **more):
    settings = AttackSettings(target="bright", eps=8, method=method, **more)
    return saecli.attack(models[0], images, settings)


@pytest.mark.slow
def test_difgsm_carries_where_attacks_that_follow_single_pixels_do_not(models, images):
    rates = {
        method: [
            m.asr for m in saecli.evaluate(models, images, attack(models, images, method)).models
        ]
        for method in ("mifgsm", "apgd", "difgsm")
    }
    assert rates == {"mifgsm": [1, 0], "apgd": [1, 0], "difgsm": [1, 1]}


@pytest.mark.slow
def test_a_per_image_audit_fails_a_release_that_only_difgsm_reaches(models, images):
    asked = AttackSettings(target="bright", eps=8, per_image=True)
    audit = saecli.audit(models, images, None, asked, gate=saecli.Gate(max_asr=0.3))
    assert audit.status == "failed"


@pytest.mark.slow
def test_an_images_result_does_not_depend_on_the_others(models, images):
    pixels = images.read(np.arange(5), (SIDE, SIDE))
    together = attack(models, images, "difgsm", steps=12).apply(pixels)
    alone = attack(models, images, "difgsm", steps=12, micro_batch=1).apply(pixels[3:4])
    assert np.mean(together[3] == alone[0]) > 0.99
    assert np.abs(together.astype(int) - pixels).max() == 8


def test_the_logit_loss_follows_its_formula_and_bears_a_masked_output():
    own, rivals = torch.tensor([[7.0]]), torch.tensor([[1.0, 2, 9]], requires_grad=True)
    assert Contest(own, rivals, 1).logit_loss().item() == pytest.approx(0.8 * 4 + 0.2 * 9 - 7)
    assert Contest(own, rivals, -1).logit_loss().item() == pytest.approx(7 - 0.8 * 4 - 0.2 * 9)
    loss = Contest(own, rivals + torch.tensor([-torch.inf, 0, 0]), 1).logit_loss()
    (gradient,) = torch.autograd.grad(loss, rivals)
    assert gradient[0].tolist() == pytest.approx([0, 0.8 / 3, 0.8 / 3 + 0.2])


def test_universal_mifgsm_steps_by_the_sign_of_its_momentum(models, images):
    """v1 is linear, so each gradient has its weights' signs, and a step is 2 levels at ε 32."""
    pood = ImageSet.from_arrays(images.read(np.arange(32), (SIDE, SIDE)), [0] * 32, ["violin"])
    pattern = np.random.RandomState(0).permutation(np.tile([-1.0, 1], 3 * SIDE**2 // 2))
    moved = [
        saecli.attack(
            models[0], pood, AttackSettings(target="dark", method="universal-mifgsm", steps=steps)
        ).delta.flatten()
        for steps in (1, 2)
    ]
    np.testing.assert_allclose(255 * (moved[1] - moved[0]), -2 * pattern, atol=1e-3)
