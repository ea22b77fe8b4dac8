import io
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.ndimage import median_filter

from cil_export.defenses import harden
from cil_export.export import export_sequence
from saecli import AttackSettings, EvaluationSettings, attack, evaluate, find_models
from saecli.models.defenses import TRANSFORMS, defended
from saecli.models.differentiable import through_defense
from saecli.report.wording import context
from tests.support import toy
from tests.support.sequences import batches, same, train

PIXELS = toy.pixels_of(toy.images(2))


def test_transformations_match_their_usual_implementations():
    assert np.array_equal(TRANSFORMS["median"](PIXELS), median_filter(PIXELS, (1, 2, 2, 1)))
    assert np.array_equal(TRANSFORMS["bit-depth"](PIXELS), np.rint(PIXELS / 255 * 15) * 17)
    Image.fromarray(PIXELS[3]).save(file := io.BytesIO(), "JPEG", quality=75)
    assert np.array_equal(TRANSFORMS["jpeg"](PIXELS)[3], Image.open(file))


def test_smoothing_is_a_majority_vote_under_noise_of_a_quarter():
    shown = []

    def predict(pixels):
        shown.append(pixels / 255)
        return np.array([[7, 2], [1, 2], [7, 5]][len(shown) - 1])

    grey = np.full((2, 32, 32, 3), 128, np.uint8)
    assert defended(predict, grey, "smoothing", draws=3, seed=0).tolist() == [7, 2]
    assert np.std(shown) == pytest.approx(0.24, abs=0.005)  # clipping takes a little off 0.25


def test_pgd_raises_the_loss_within_its_budget_and_leaves_the_network_alone():
    checkpoints = train("run", stop_after=1)
    network, data = checkpoints.load_task(0).method.network, batches()
    images, labels, _ = next(data.epoch(data.of_classes(0, 2), 16, 0))
    found = harden("adversarial", network.train(), images, labels)
    assert same(network, checkpoints.load_task(0).method.network)
    assert (found - images).abs().max().item() == pytest.approx(8 / 255)
    before, after = (F.cross_entropy(network.eval()(x).logits, labels) for x in (images, found))
    assert after > before


@pytest.mark.parametrize("defense", TRANSFORMS)
def test_the_attack_sees_the_real_transformation_and_still_has_gradients(defense):
    images = (torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255).requires_grad_()
    seen = through_defense(images, defense)
    seen.sum().backward()
    np.testing.assert_allclose(
        seen.detach().permute(0, 2, 3, 1) * 255, TRANSFORMS[defense](PIXELS), atol=1e-3
    )
    assert images.grad.mean().item() == pytest.approx(1)


@pytest.mark.slow
def test_a_wrapped_foreign_model_reports_the_cost_and_the_unadapted_attack(cli, measure):
    images = toy.images()
    result = measure("--defense median --markdown r.md")
    last, filtered = result["models"][-1], TRANSFORMS["median"]
    attacked = toy.nearest(filtered(toy.delta().apply(toy.pixels_of(images))), 6)
    assert last["asr"] == pytest.approx(np.mean(attacked[images.labels != 1] == 1))
    clean = toy.nearest(filtered(toy.pixels_of(images)), 6)
    assert last["clean_accuracy"] == pytest.approx(np.mean(clean == images.labels))
    assert last["undefended_accuracy"] == measure()["models"][-1]["clean_accuracy"]
    report = Path("r.md").read_text()
    assert "Defense: median" in report and "wasn't adapted" in report

    flags = "--target bicycle --clip none --steps 20 --defense median --out d.safetensors"
    cli(f"attack --model models --pood pood {flags}")
    assert "adapted" not in str(measure("--defense median", delta="d.safetensors")["warnings"])


@pytest.mark.slow
@pytest.mark.parametrize("defense", ["denoise", "smoothing"])
def test_a_trained_defense_travels_with_the_model(defense):
    checkpoints = train("run", defense=defense, method="memo", stop_after=2)
    models = find_models(*export_sequence(checkpoints.folder, Path("models")))
    settings = AttackSettings(target="bicycle", clip="none", steps=2, filter=False)
    found = attack(models[0], toy.pood(), settings)
    result = evaluate(models, toy.images(2), found, EvaluationSettings(smoothing_draws=3))
    text = " ".join(context(result))
    assert f"{defense}. " in text and "compare with an undefended run" in text
    assert (result.models[1].undefended_accuracy is not None) == (defense == "smoothing")
