"""What each method must and must not change."""

import copy
from functools import cache
from itertools import pairwise

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

from cil_export.catalogue import METHODS
from cil_export.export import describe, to_onnx
from cil_export.loop import StageState, train_stage
from cil_export.methods.base import TaskData
from cil_export.methods.cosine import nca, spatial_distance
from cil_export.methods.distillation import blended_loss, distillation, soften
from cil_export.methods.expansion import class_weights
from saecli import AttackSettings, attack, find_models
from tests.support import toy
from tests.support.exporting import export_quickly
from tests.support.sequences import batches, same, train


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return cache(lambda name, **more: train(tmp_path_factory.mktemp(name), method=name, **more))


@pytest.fixture
def tasks(run):
    return lambda name: [run(name).load_task(task).method for task in range(3)]


def next_update(checkpoints):
    """The method and its stages at the start of the second task."""
    first, data = checkpoints.load_task(0), batches()
    first.method.next_task()
    indices = np.concatenate([data.of_classes(2, 4), first.memory])
    return first.method, first.method.stages(TaskData(data, first.memory, indices)), data


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "head"),
    [*((name, "linear") for name in METHODS), ("icarl", "nme"), ("foster", "student")],
)
def test_the_export_is_the_scored_classifier_and_can_be_attacked(
    run, tmp_path, name, head, monkeypatch
):
    if head == "student" or (head == "linear" and name in ("finetune", "icarl", "wa", "bic")):
        export_quickly(monkeypatch)  # these have replay's graph
    checkpoints = run(name) if head == "linear" else run(name, head=head)
    trained, path = checkpoints.load_task(2), tmp_path / "model.onnx"
    metadata = describe(checkpoints.plan(), 2, checkpoints.path(2))
    path.write_bytes(to_onnx(trained.predictor(), trained.sample, metadata))

    session, test = onnxruntime.InferenceSession(path), toy.images(4, seed=1)
    images = torch.from_numpy(toy.pixels_of(test)).permute(0, 3, 1, 2) / 255
    (logits,) = session.run(None, {"images": images.numpy()})
    assert np.mean(logits.argmax(1) == test.labels) == checkpoints.accuracy(2)
    if head != "nme":
        unfolded = trained.method.student if head == "student" else trained.method.network
        np.testing.assert_allclose(logits, unfolded.eval()(images).logits.detach(), atol=1e-4)

    settings = AttackSettings(target="apple", clip="none", steps=12, sigma=1, augment=False)
    found = attack(find_models(path)[0], toy.pood(), settings, device="cpu")
    attacked = (images + torch.from_numpy(found.delta)).clamp(0, 1).numpy()
    lead = lambda z: (z[:, 5] - z[:, :5].mean(1)).mean()  # noqa: E731
    assert lead(session.run(None, {"images": attacked})[0]) > lead(logits)


def test_distillation_matches_its_formula_and_rests_at_the_teacher():
    student, teacher = torch.randn(4, 5, requires_grad=True), torch.randn(4, 3)
    kept = -((teacher / 2).softmax(1) * (student[:, :3] / 2).log_softmax(1)).sum(1).mean()
    labels = torch.tensor([0, 4, 2, 3])
    expected = 0.4 * F.cross_entropy(student, labels) + 0.6 * kept
    torch.testing.assert_close(blended_loss(student, teacher, labels), expected)
    distillation(student, soften(student[:, :3].detach())).backward()
    assert student.grad.abs().max() < 1e-7


@pytest.mark.parametrize("name", ["icarl", "wa", "bic", "podnet"])
def test_the_teacher_is_the_previous_model_unchanged(tasks, name):
    for before, after in pairwise(tasks(name)):
        assert same(after.teacher, before.predictor())
        assert not same(after.network.backbones, before.network.backbones)


def test_finetune_keeps_no_memory_and_gives_old_rows_no_gradient(run):
    method, (stage,), data = next_update(run("finetune"))
    assert not len(run("finetune").load_task(2).memory)
    stage.loss(*next(data.epoch(stage.choose_images(), 16, 0))[:2]).backward()
    gradient = method.network.head.weight.grad
    assert not gradient[:2].any() and gradient[2:].any()


def test_nme_uses_unit_prototypes_of_the_exemplars_and_not_the_head(run):
    trained, data = run("icarl", head="nme").load_task(2), batches()
    network = trained.method.network.eval()
    exemplars = trained.memory[data.labels[trained.memory] == 3]
    mean = F.normalize(network(next(data.in_order(exemplars))).features).mean(0)
    torch.testing.assert_close(trained.prototypes[3], mean / mean.norm())
    before = trained.predictor()(trained.sample).logits
    network.head.weight.data.zero_()
    assert torch.equal(trained.predictor()(trained.sample).logits, before)


@pytest.mark.parametrize("name", ["wa", "der", "memo"])
def test_aligned_methods_end_with_equal_row_norms(tasks, name):
    norms = tasks(name)[2].network.head.weight.norm(dim=1)
    torch.testing.assert_close(norms[:4].mean(), norms[4:].mean())


def test_bic_fits_only_the_newest_pair_on_a_balanced_hold_out(run, tasks):
    method, (update, bias), data = next_update(run("bic"))
    held = bias.choose_images()
    assert np.bincount(data.labels[held]).tolist() == [1] * 4
    assert not set(held) & set(update.choose_images())
    before = copy.deepcopy(dict(method.named_parameters()))
    list(train_stage(method, bias, data, StageState(held)))
    moved = [name for name, p in method.named_parameters() if not torch.equal(p, before[name])]
    assert moved == ["network.correction.pairs.1"]
    _, second, third = tasks("bic")
    assert third.correction.pairs[0].tolist() == [1, 0]
    assert torch.equal(third.correction.pairs[1], second.correction.pairs[1])


def test_bic_fits_no_pair_on_new_classes_alone(run):
    method = run("bic", memory_size=6).load_task(2).method
    assert method.correction.pairs[2].tolist() == [1, 0]


@pytest.mark.slow
def test_podnet_freezes_old_proxies_and_balances_on_equal_classes(run, tasks):
    for before, after in pairwise(tasks("podnet")):
        assert all(map(torch.equal, before.network.head.tasks, after.network.head.tasks))
    _, (_, balance), data = next_update(run("podnet", memory_size=10))
    assert np.bincount(data.labels[balance.choose_images()]).tolist() == [5] * 4


def test_podnet_losses():
    logits = torch.tensor([[2.0, 0.5, -1.0]])
    torch.testing.assert_close(nca(logits, torch.tensor([0])), -logits.log_softmax(1)[0, 0])
    wrong = 1.5 + np.log(1 + np.exp(0) + np.exp(-3))
    assert nca(logits, torch.tensor([1])).item() == pytest.approx(wrong)
    maps = torch.randn(2, 3, 4, 4, requires_grad=True)
    distance = spatial_distance([maps], [maps.detach()])
    distance.backward()
    assert distance == 0 and maps.grad.isfinite().all()
    left, right = torch.tensor([[[[1.0, 0], [0, 0]]]]), torch.tensor([[[[0, 3.0], [0, 0]]]])
    assert spatial_distance([left], [right]).item() == pytest.approx(1)


@pytest.mark.parametrize("name", ["der", "memo"])
def test_expanding_methods_leave_old_backbones_alone(tasks, name):
    _, second, third = (method.network for method in tasks(name))
    assert same(third.backbones[:2], second.backbones)
    assert not same(third.backbones[2], third.backbones[1])
    assert third.head.in_features == 3 * 64
    assert same(third.trunk, second.trunk) == (name == "der")


def test_foster_boosts_on_the_frozen_student(tasks):
    first, second, third = tasks("foster")
    assert same(second.network.backbones[0], first.network.backbones[0])
    assert same(third.network.backbones[0], second.student.backbones[0])
    assert not same(second.student.backbones[0], first.network.backbones[0])
    assert (len(third.network.backbones), len(third.student.backbones)) == (2, 1)
    weights = class_weights(np.array([20, 500]), 0.96)
    assert weights.mean().item() == pytest.approx(1)
    assert (weights[0] / weights[1]).item() == pytest.approx((1 - 0.96**500) / (1 - 0.96**20))
