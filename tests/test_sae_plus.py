import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper
from scipy.ndimage import uniform_filter
from scipy.special import logsumexp, softmax

from saecli import AttackSettings, ImageSet, InputError, Message, Progress, attack, find_models
from saecli.attacks.sae_plus import SaePlus, fine_colour, lead_loss, look_alikes
from saecli.models.contest import Contest
from saecli.models.operators import OPERATORS
from saecli.models.soft_gradients import SoftGradients
from saecli.perturbations.crops import crop, draw_aligned_crops, draw_crops
from tests.support import toy
from tests.support.graphs import graph, normal


def run(model="m.onnx", pood=None, out=None, listener=lambda event: None, **settings):
    if model == "m.onnx":
        toy.model(model)
    given = {"target": "bicycle", "method": "sae-plus", "clip": "none", "steps": 20} | settings
    first = find_models(model, labels=toy.NAMES)[0]
    pood, settings = pood or toy.pood(), AttackSettings(**given)
    return attack(first, pood, settings, device="cpu", out=out, listener=listener)


def test_the_lead_loss_follows_its_formula_and_never_saturates():
    logits = torch.tensor([[1.0, 90, -3, 4]], requires_grad=True)
    leads = np.array([1, 90, -3, 4]) - 23
    expected = 0.2 * 0.67 * logsumexp(leads[[0, 2, 3]] / 0.67) - leads[1]
    loss = lead_loss(Contest(logits[:, 1:2], logits[:, [0, 2, 3]], 1), 1)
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


def test_a_crop_without_zoom_is_a_window_of_the_image():
    images = torch.rand(2, 3, 8, 12)
    corners = torch.tensor([[1, -0.5, -0.5], [1, 0.5, 0.5]])
    expected = torch.stack([images[0, :, :4, :6], images[1, :, 4:, 6:]])
    torch.testing.assert_close(crop(images, corners, (4, 6)), expected)


def test_a_crop_that_takes_in_twice_as_much_averages_four_pixels():
    images = torch.rand(1, 3, 8, 12)
    halved = images.unflatten(3, (6, 2)).unflatten(2, (4, 2)).mean((3, 5))
    torch.testing.assert_close(crop(images, torch.tensor([[2.0, 0, 0]]), (4, 6)), halved)


def test_crops_are_drawn_over_their_whole_range():
    drawn = draw_crops(2000, torch.Generator().manual_seed(0), zoom=np.log(2), shift=0.25)
    assert drawn.amin(0).tolist() == pytest.approx([0.5, -0.25, -0.25], abs=0.01)
    assert drawn.amax(0).tolist() == pytest.approx([2, 0.25, 0.25], abs=0.01)


@pytest.mark.parametrize(
    "window",
    [
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
        {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_UPPER"},
        {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1},
        {"kernel_shape": [2, 2], "dilations": [2, 2]},
    ],
)
def test_a_max_pool_keeps_its_values_and_each_windows_whole_gradient(window):
    values = torch.randn(1, 2, 8, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()
    with SoftGradients():
        result = OPERATORS["MaxPool"](values, **window)
    assert torch.equal(result, OPERATORS["MaxPool"](values, **window))
    (gradient,) = torch.autograd.grad(result.sum(), values)
    assert gradient.sum().item() == pytest.approx(result.numel())
    assert bool((gradient > 0).all()) == ("dilations" not in window)


def test_a_max_pool_shares_its_gradient_by_a_softmax():
    values = torch.tensor([[[[-1.0, 0, 1, 2], [3, 1, 0, 2]]]], requires_grad=True)  # spread 1
    with SoftGradients():
        result = OPERATORS["MaxPool"](values, kernel_shape=[2, 4])
    (gradient,) = torch.autograd.grad(result.sum(), values)
    assert gradient.numpy() == pytest.approx(softmax(2 * values.detach().numpy()), abs=1e-6)


def test_soft_gradients_leave_the_values_exact_and_reach_units_that_are_off():
    values = torch.tensor([-2.0, -2, 2, 2]).repeat(1, 1, 2, 1).requires_grad_()
    with SoftGradients():
        result = torch.relu(values)
    assert torch.equal(result, values.relu())
    (gradient,) = torch.autograd.grad(result.sum(), values)
    assert gradient[0, 0, 0].tolist() == pytest.approx(1 / (1 + np.exp([4.5, 4.5, -4.5, -4.5])))


@pytest.mark.parametrize("whole", [(224, 224), (160, 299)])
def test_an_aligned_crop_meets_a_repeated_tile_in_phase(whole):
    tile, size = torch.rand(3, 32, 32), (96, 160)
    images = tile.tile(8, 1, 10, 10)[..., : whole[0], : whole[1]]
    drawn = draw_aligned_crops(8, torch.Generator().manual_seed(0), whole, size, 32)
    assert len(drawn.unique(dim=0)) > 3
    torch.testing.assert_close(crop(images, drawn, size), tile.tile(8, 1, 3, 5), atol=1e-4, rtol=0)


def period_of(delta):
    return next(n for n in range(1, 161) if np.array_equal(delta[..., n:], delta[..., :-n]))


def photo_model(takes_any_size=True):
    pooling = ("GlobalAveragePool", 4) if takes_any_size else ("Identity", 4 * 10 * 10)
    nodes = [
        helper.make_node("Conv", ["x", "k"], ["maps"], strides=[16, 16]),
        helper.make_node("Relu", ["maps"], ["active"]),
        helper.make_node(pooling[0], ["active"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["row"]),
        helper.make_node("MatMul", ["row", "w"], ["z"]),
    ]
    onnx.save(graph(nodes, {"k": normal(4, 3, 5, 5), "w": normal(pooling[1], 6)}, 160), "p.onnx")


@pytest.mark.parametrize(
    ("takes_any_size", "augment", "tile", "crops"),
    [
        (True, True, 160, [128]),
        (False, True, 160, [160]),
        (True, False, 32, [96]),
        (False, False, 32, []),
    ],
)
def test_on_photos_delta_is_learned_on_crops_and_is_a_tile_without_augmentation(
    takes_any_size, augment, tile, crops, monkeypatch
):
    photo_model(takes_any_size)
    sizes = set()
    monkeypatch.setattr(
        "saecli.attacks.sae_plus.crop", lambda *given: sizes.add(given[2]) or crop(*given)
    )
    delta = run("p.onnx", steps=3, augment=augment).delta
    assert delta.shape == (3, 160, 160) and sizes == {(side, side) for side in crops}
    assert period_of(delta) == tile


def test_a_close_up_is_two_tiles_wide_and_takes_soft_gradients(monkeypatch):
    photo_model()
    sizes, modes, enter = set(), [], SoftGradients.__enter__
    monkeypatch.setattr(
        "saecli.attacks.sae_plus.crop", lambda *given: sizes.add(given[2]) or crop(*given)
    )
    monkeypatch.setattr(SoftGradients, "__enter__", lambda mode: modes.append(mode) or enter(mode))
    delta = run("p.onnx", steps=3, augment=False, options={"close_up": True}).delta
    assert (sizes, period_of(delta), bool(modes)) == ({(64, 64)}, 32, True)
    with pytest.raises(InputError, match="--no-augment"):
        run("p.onnx", steps=3, options={"close_up": True})


@pytest.mark.parametrize(
    ("flags", "has_close_ups"), [("", True), ("--upload jpeg=90", False), ("--patch 5%", False)]
)
def test_a_direct_audit_takes_close_ups_where_it_can_crop(cli, flags, has_close_ups, monkeypatch):
    photo_model()
    toy.write_labels("labels.txt")
    toy.write_folders(toy.images(2), "images")
    toy.write_folders(toy.pood(), "pood")
    names = []

    def note(auditor, models, attacks):
        (evidence,) = auditor.plan(models).agenda.everything
        names.extend(member.name for member in evidence.members)
        raise InputError("Planned.")

    monkeypatch.setattr("saecli.workflows.audit.audit._Auditor.audit", note)
    given = "--labels labels.txt --dataset images --pood pood --clip none --target road"
    cli(f"audit p.onnx {given} --max-direct-asr 0.5 {flags}", expect=2)
    assert ("SAE+ on close-ups" in names, "SAE+" in names) == (has_close_ups, not has_close_ups)
    assert "soft gradients" in names  # a tile can't reach a weakness that lies in one place


@pytest.mark.parametrize(
    ("needed", "given", "tile"),
    [(1e6, {}, 32), (-1e6, {}, 160), (1e6, {"augment": True}, 160), (1e6, {"steps": 3}, 160)],
)
def test_a_weak_trial_turns_to_the_small_tile_unless_told_not_to(monkeypatch, needed, given, tile):
    monkeypatch.setattr("saecli.attacks.sae_plus.TRIAL_STEPS", 2)
    monkeypatch.setattr("saecli.attacks.sae_plus.LASTING_LEAD", needed)
    photo_model()
    events = []
    found = run("p.onnx", listener=events.append, **{"steps": 4} | given)
    assert period_of(found.delta) == tile and found.provenance["augment"] == (tile == 160)
    assert any("goes on without" in getattr(e, "text", "") for e in events) == (tile == 32)


def test_the_trial_judges_the_lead_that_onnxruntime_sees(monkeypatch):
    photo_model()
    leads, lead = [], SaePlus._lead

    def note(learner):
        clean = learner.model.pool.take(learner.model.pool.some()).numpy()
        attacked = (clean + learner.delta.detach().numpy()).clip(0, 1)
        session = onnxruntime.InferenceSession("p.onnx", providers=["CPUExecutionProvider"])
        before, after = (
            np.concatenate([session.run(None, {"x": image[None]})[0] for image in images])
            for images in (clean, attacked)
        )
        unit = np.sqrt((before - before.mean(1, keepdims=True)).var(0).mean())
        after = (after - after.mean(1, keepdims=True)) / unit
        runner_up = 0.67 * logsumexp(np.delete(after, toy.TARGET, 1) / 0.67, 1)
        leads.append((lead(learner), np.mean(after[:, toy.TARGET] - 0.2 * runner_up)))
        return leads[-1][0]

    monkeypatch.setattr("saecli.attacks.sae_plus.TRIAL_STEPS", 2)
    monkeypatch.setattr(SaePlus, "_lead", note)
    run("p.onnx", steps=4)
    ((ours, expected),) = leads
    assert ours == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("stop", [1, 3])
def test_an_attack_resumes_on_either_side_of_its_trial(monkeypatch, stop):
    def interrupt(event):
        if isinstance(event, Progress) and (event.job, event.done) == ("Attacking", stop):
            raise TimeoutError

    monkeypatch.setattr("saecli.attacks.sae_plus.TRIAL_STEPS", 2)
    monkeypatch.setattr("saecli.attacks.sae_plus.LASTING_LEAD", 1e6)
    photo_model()
    with pytest.raises(TimeoutError):
        run("p.onnx", out="d.safetensors", listener=interrupt, steps=5)
    events = []
    resumed = run("p.onnx", out="d.safetensors", listener=events.append, steps=5)
    assert Message(f"Resuming after step {stop}.") in events
    assert resumed.sha256 == run("p.onnx", steps=5).sha256
