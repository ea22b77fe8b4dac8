"""Class order, task split, memory, augmentation and schedules."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cil_export.batches import augment_thumbnails
from cil_export.memory import herd, update_memory
from cil_export.planning import make_plan, order_classes, task_sizes
from cil_export.schedules import schedule_for
from saecli import InputError, TrainSettings
from saecli.data.loading import subset_wnids
from tests.support import toy
from tests.support.sequences import batches


def test_class_order_is_pycils():
    order = order_classes([str(n) for n in range(100)], TrainSettings())
    assert order[:5] + order[-3:] == ("68", "56", "78", "8", "23", "49", "57", "33")


def test_imagenet100_is_fosters_list():
    chosen = subset_wnids("imagenet100")
    assert chosen[:3] == ["n01729322", "n01514668", "n04550184"]
    order = order_classes(sorted(chosen), TrainSettings())
    assert order[:3] == ("n03710193", "n03089624", "n04152593")
    assert len({*chosen, *subset_wnids("imagenet900")}) == 1000


@pytest.mark.parametrize(
    ("classes", "settings", "sizes"),
    [
        (100, {}, (10,) * 10),
        (100, {"initial_classes": 50, "increment": 10}, (50, 10, 10, 10, 10, 10)),
        (100, {"initial_classes": 50, "tasks": 3}, (50, 25, 25)),
        (7, {"increment": 3}, (3, 3, 1)),
        (7, {"tasks": 3}, (3, 2, 2)),
        (7, {"tasks": 1}, (7,)),
    ],
)
def test_task_sizes(classes, settings, sizes):
    assert task_sizes(classes, TrainSettings(**settings)) == sizes


@pytest.mark.parametrize("settings", [{}, {"initial_classes": 9}, {"increment": 3, "tasks": 5}])
def test_impossible_splits_are_refused(settings):
    with pytest.raises(InputError, match="don't split that way"):
        task_sizes(7, TrainSettings(**settings))


@pytest.mark.parametrize(
    ("initial", "increment", "wide"), [(4, 4, True), (None, 4, True), (3, 2, False), (2, 4, False)]
)
def test_the_stem_follows_pycils_rule(initial, increment, wide):
    settings = TrainSettings(initial_classes=initial, increment=increment)
    assert make_plan(settings, toy.images(1), "quick").wide_stem == wide


def test_herding_follows_its_definition():
    features = np.random.RandomState(0).normal(size=(30, 5))
    picks = []
    for _ in range(10):
        free = [n for n in range(30) if n not in picks]
        gap = lambda n: np.linalg.norm(features.mean(0) - features[[*picks, n]].mean(0))  # noqa: E731
        picks.append(min(free, key=gap))
    assert herd(features, 10).tolist() == picks
    assert herd(features, 4).tolist() == picks[:4]
    assert sorted(herd(features, 99)) == list(range(30))


def test_memory_sizes_are_pycils(monkeypatch):
    labels = np.repeat(np.arange(100), 200)
    data = SimpleNamespace(
        labels=labels, of_classes=lambda a, b: np.flatnonzero((labels >= a) & (labels < b))
    )
    monkeypatch.setattr("cil_export.memory.unit_features", lambda n, d, i: torch.randn(len(i), 2))
    memory, sizes = np.empty(0, int), []
    for stop in range(10, 101, 10):
        earlier = memory
        memory = update_memory(memory, None, data, range(stop - 10, stop), 2000 // stop)
        assert set(memory[labels[memory] < stop - 10]) <= set(earlier)
        sizes.append(len(set(memory)))
    assert sizes == [2000, 2000, 1980, 2000, 2000, 1980, 1960, 2000, 1980, 2000]


def test_an_epoch_visits_every_image_once():
    data, indices = batches(), np.arange(5, 60)
    labels = [labels for _, labels, _ in data.epoch(indices, 16, seed=3)]
    assert [len(batch) for batch in labels] == [16, 16, 16, 7]
    assert sorted(torch.cat(labels).tolist()) == sorted(data.labels[indices])


def test_augmentation_is_a_shifted_flipped_brightened_copy():
    image = np.random.RandomState(0).randint(20, 200, (8, 8, 3)).astype(np.uint8)
    padded = np.pad(image, ((4, 4), (4, 4), (0, 0))) / 255
    moves = [(y, x, flip) for y in range(9) for x in range(9) for flip in (1, -1)]
    views = np.stack([padded[y : y + 8, x : x + 8][:, ::flip] for y, x, flip in moves])
    batch = torch.from_numpy(np.repeat(image[None], 300, 0))
    seen, factors = [], []
    for result in augment_thumbnails(batch, torch.Generator().manual_seed(0)):
        result = result.permute(1, 2, 0).numpy()
        scales = result.sum() / views.sum((1, 2, 3))
        errors = np.abs(views * scales[:, None, None, None] - result).max((1, 2, 3))
        assert errors.min() < 1e-5
        seen.append(moves[errors.argmin()])
        factors.append(scales[errors.argmin()])
    assert [len(set(values)) for values in zip(*seen, strict=True)] == [9, 9, 2]
    assert (min(factors), max(factors)) == pytest.approx((1 - 63 / 255, 1 + 63 / 255), abs=0.01)


@pytest.mark.parametrize(
    ("method", "stage", "epochs", "milestones", "decay"),
    [
        ("icarl", "first", 200, [60, 120, 170], 5e-4),
        ("icarl", "update", 170, [80, 120], 2e-4),
        ("finetune", "update", 80, [40, 70], 2e-4),
        ("replay", "update", 70, [30, 50], 2e-4),
        ("bic", "first", 170, [60, 100, 140], 2e-4),
        ("memo", "update", 170, [80, 120, 150], 2e-4),
        ("podnet", "update", 160, None, 5e-4),
        ("foster", "compress", 130, None, 0),
    ],
)
def test_paper_schedules_match_torchs(method, stage, epochs, milestones, decay):
    unset = dict.fromkeys(("epochs", "lr", "batch_size"))
    plan = SimpleNamespace(preset="paper", method=method, backbone="resnet32", **unset)
    schedule = schedule_for(plan, stage)
    assert (schedule.epochs, schedule.weight_decay, schedule.batch_size) == (epochs, decay, 128)
    assert not schedule.muon_rate and not schedule.nesterov
    sgd, kinds = torch.optim.SGD([torch.zeros(1)], 0.1), torch.optim.lr_scheduler
    theirs = (
        kinds.MultiStepLR(sgd, milestones) if milestones else kinds.CosineAnnealingLR(sgd, epochs)
    )
    for epoch in range(epochs):
        rate = schedule.peak_rate * schedule.share_of_peak(epoch, 0.5)
        assert rate == pytest.approx(theirs.get_last_lr()[0])
        sgd.step()
        theirs.step()
