import numpy as np
import onnx
import pytest
import torch
from scipy.ndimage import uniform_filter
from scipy.special import logsumexp

from saecli import AttackSettings, ImageSet, InputError, attack, find_models
from saecli.attacks.augmentation import UNCHANGED, augment
from saecli.attacks.sae_plus import Scaling, fine_colour, lead_loss, look_alikes
from tests.support import toy


def run(model="m.onnx", pood=None, **settings):
    if model == "m.onnx":
        toy.model(model)
    given = {"target": "bicycle", "method": "sae-plus", "clip": "none", "steps": 20} | settings
    first = find_models(model, labels=toy.NAMES)[0]
    return attack(first, pood or toy.pood(), AttackSettings(**given), device="cpu")


def test_the_lead_loss_follows_its_formula_and_never_saturates():
    logits = torch.tensor([[1.0, 90, -3, 4]], requires_grad=True)
    leads = np.array([1, 90, -3, 4]) - 23
    expected = 0.2 * 0.67 * logsumexp(leads[[0, 2, 3]] / 0.67) - leads[1]
    loss = lead_loss(logits, 1)
    assert loss.item() == pytest.approx(expected)
    assert torch.autograd.grad(loss, logits)[0][0, 1] < -0.5


def test_the_colour_penalty_spares_grey_detail_and_even_tints():
    delta = torch.randn(3, 9, 12, dtype=torch.float64)
    colour = (delta - delta.mean(0)).numpy()
    sums, counts = (uniform_filter(a, (1, 5, 5), mode="constant") for a in (colour, colour * 0 + 1))
    assert fine_colour(delta).item() == pytest.approx(np.mean((colour - sums / counts) ** 2))
    tinted_detail = delta[:1] + torch.tensor([3.0, 0, -1]).view(3, 1, 1)
    assert fine_colour(tinted_detail).item() == pytest.approx(0, abs=1e-12)


def test_the_penalty_takes_fine_colour_out_of_delta():
    free, held = (fine_colour(torch.tensor(run(colour_weight=w).delta)) for w in (0, 30))
    assert held < free / 2


def test_the_scale_of_a_models_logits_changes_nothing():
    model = onnx.load(toy.model("scaled.onnx"))
    for tensor in (t for t in model.graph.initializer if t.name in ("w2", "b2")):
        scaled = onnx.numpy_helper.to_array(tensor) / 64
        tensor.CopyFrom(onnx.numpy_helper.from_array(scaled, tensor.name))
    onnx.save(model, "scaled.onnx")
    assert run("scaled.onnx").sha256 == run().sha256


def test_look_alikes_are_the_nearest_labels_still_to_come():
    angles = torch.tensor([0, 0.1, 0.9, 0.3, 2.0, 0.5, 1.2])
    labels = torch.stack([angles.cos(), angles.sin()], 1)
    assert look_alikes(labels, 0, [0, 1]) == [3, 5, 2]
    assert look_alikes(labels, 0, [*range(7)]) == [1, 3, 5]


def test_images_that_all_score_alike_are_refused():
    same = ImageSet.from_arrays(np.zeros((4, 16, 16, 3), np.uint8), [0, 1] * 2, ["violin", "jug"])
    with pytest.raises(InputError, match="same scores"):
        run(pood=same)


def test_the_constants_follow_large_sizes_and_leave_thumbnails_alone():
    assert Scaling.of((32, 32), 8) == Scaling.of((64, 64), 32) == (1, 5, 1)
    assert Scaling.of((128, 128), 16) == (1 / 8, 9, 3)
    images, drawn = torch.rand(1, 3, 70, 90), torch.cat([UNCHANGED, torch.zeros(12)])[None]
    torch.testing.assert_close(augment(images, drawn), images, atol=1e-4, rtol=0)
