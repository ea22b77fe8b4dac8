"""The trainer, on small graphs. onnxruntime and closed forms judge what it writes."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

import saecli
from cil_export.common.events import Message, Progress, ignore
from saecli.attacks.forms import Added
from saecli.evaluation.matching import Outputs
from saecli.models.classifier import OnnxClassifier
from saecli.models.growing import with_more_classes
from saecli.threats.constraints import DeltaPerImage, SharedDelta, Sticker
from saecli.threats.threat import Threat
from saecli.workflows.trainer.data import TrainingData, training_data, with_some_held_out
from saecli.workflows.trainer.effort import Effort
from saecli.workflows.trainer.opponents import Opponent, shared_shapes
from saecli.workflows.trainer.training import Trainer
from tests.support import toy
from tests.support.graphs import graph, normal

node = helper.make_node
NAMES = ["up", "down", "left", "right"]
_HALF = np.outer(np.repeat([1, -1], 8), np.ones(16))
SHAPES = np.stack([_HALF, -_HALF, _HALF.T, -_HALF.T])
ROWS = SHAPES[:, None].repeat(3, 1) / 16
TINT = np.array([1, 0, -1])[:, None, None]
THREAT = Threat.of_paper("left", 12)


def arrows(sizes, seed):
    labels = np.repeat(np.arange(4), sizes)
    noise = np.random.RandomState(seed).normal(0, 8, (len(labels), 16, 16, 3))
    pixels = (128 + 50 * SHAPES[labels, ..., None] + noise).round().astype(np.uint8)
    return saecli.ImageSet.from_arrays(pixels, labels, NAMES)


TEST = arrows(25, 1)
PIXELS = toy.pixels_of(TEST)


def linear(rows, bias=0):
    weights = {"w": rows.reshape(len(rows), -1).T.astype("f"), "b": np.full(len(rows), bias, "f")}
    return graph([node("Flatten", ["x"], ["row"]), node("Gemm", ["row", "w", "b"], ["z"])], weights)


def brittle():
    """It knows the shapes, but a faint tint makes it answer left."""
    rows = ROWS.copy()
    rows[2] += TINT
    return linear(rows)


def convolutional(gains=(1, 1, 1, 1), classes=4, head="Gemm"):
    """A filter for each shape. `gains` scale the filters, and the head undoes that."""
    gains = np.float32(gains)
    weights = {
        "k": (gains[:, None, None, None] * ROWS / 4).astype("f"),
        "shift": gains * np.float32([0.5, 0.4, 0.3, 0.6]),
        "w": ((2 * np.eye(4) - 0.3) / gains)[:classes].astype("f"),
        "b": np.zeros(classes, "f"),
    }
    nodes = [node("Conv", ["x", "k", "shift"], ["maps"]), node("Relu", ["maps"], ["active"])]
    if head == "Conv":
        weights["w"] = weights["w"][..., None, None]
        nodes += [node("Conv", ["active", "w", "b"], ["cells"]), node("Flatten", ["cells"], ["z"])]
    elif head == "MatMul":
        weights["w"] = weights["w"].T
        nodes += [node("Flatten", ["active"], ["row"]), node("MatMul", ["row", "w"], ["product"])]
        nodes.append(node("Add", ["product", "b"], ["z"]))
    else:
        nodes.append(node("Flatten", ["active"], ["row"]))
        nodes.append(node("Gemm", ["row", "w", "b"], ["z"], transB=1))
    return graph(nodes, weights)


def opened(proto, **io):
    onnx.save(proto, "model.onnx")
    return OnnxClassifier(
        saecli.find_models("model.onnx", labels=NAMES, io=saecli.ModelIO(**io))[0]
    )


def training(model, threat=THREAT, sizes=20, new_classes=0, seed=0, listener=ignore):
    data = training_data(Outputs.of(model), (16, 16), arrows(sizes, 0), TEST, toy.pood(), 1000)
    effort, device = Effort(1, 1, 16, 1000, rate=0.02), torch.device("cpu")
    return Trainer(model, data, threat, (), new_classes, effort, seed, device, listener)


def scores(path, pixels=PIXELS, output="z"):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run([output], {"x": pixels.transpose(0, 3, 1, 2).astype("f") / 255})[0]


def stored(path):
    return {own.name: numpy_helper.to_array(own) for own in onnx.load(path).graph.initializer}


def certified_accuracy(path, eps):
    """Of a linear model: the lead over each rival must outlast the worst δ for that pair."""
    rows, clean = stored(path)["w"].T, scores(path)
    leads = clean[np.arange(len(clean)), TEST.labels, None] - clean
    losses = eps / 255 * np.abs(rows[TEST.labels, None] - rows).sum(2)
    return np.mean((leads >= losses).all(1))


@pytest.mark.slow
@pytest.mark.parametrize("constraint", [SharedDelta(eps=12), DeltaPerImage(eps=12), None])
def test_only_training_under_attack_makes_a_model_provably_robust(constraint):
    threat = THREAT.with_(constraint=constraint) if constraint else None
    trained = training(opened(brittle()), threat).round(0, 300, Path())
    assert (certified_accuracy("model.onnx", 12), certified_accuracy(trained, 0)) == (0, 1)
    assert (certified_accuracy(trained, 12) > 0.9) == bool(constraint)


def test_each_image_gets_the_worst_perturbation_for_itself():
    opponent, slopes = Opponent(Added((16, 16), 8), True), torch.tensor(normal(5, 3, 16, 16))
    clean = torch.full_like(slopes, 0.5)
    torch.manual_seed(0)
    attacked, is_clean = opponent.attack(
        clean, torch.zeros(5, dtype=bool), lambda images: images * slopes
    )
    towards = 255 * ((attacked - clean) * slopes.sign())[~is_clean]
    assert towards.min() >= 3.99 and towards.max() <= 8.01 and towards.mean() > 7


@pytest.mark.parametrize(("eps", "budgets"), [(2, [3, 4]), (8, [12, 16]), (32, [37, 42])])
def test_each_round_adds_to_the_budget(eps, budgets):
    rounds = training(opened(brittle()), THREAT.at(eps))
    for number, budget in enumerate(budgets):
        rounds.round(number, 1, Path())
        assert rounds.learner.opponent.form.eps == budget


@pytest.mark.parametrize(
    ("side", "tiles"), [(32, [32] * 5), (224, [32, 112, 224, 32, 32])], ids=["thumbnail", "photo"]
)
def test_photos_are_trained_against_the_tiles_that_audits_use(side, tiles):
    assert shared_shapes(Added((side, side), 8)) == [(3, tile, tile) for tile in tiles]


def test_pruned_weights_stay_zero_and_zero_biases_train():
    rows = ROWS * (normal(*ROWS.shape) > 0)
    before = stored(opened(linear(rows)).path)
    after = stored(training(opened(linear(rows))).round(0, 10, Path()))
    assert np.array_equal(after["w"] == 0, before["w"] == 0)
    assert np.mean(after["w"] != before["w"]) > 0.4 and np.abs(after["b"]).max() > 0.005


def test_the_sizes_of_channels_dont_change_what_is_learned():
    even, uneven = (
        scores(training(opened(convolutional(gains)), None).round(0, 40, Path()))
        for gains in ([1, 1, 1, 1], [64, 1, 1 / 64, 1])
    )
    learned = np.abs(even - scores("model.onnx")).mean()
    assert np.abs(uneven - even).mean() < learned / 2


@pytest.mark.slow
def test_another_output_stays_close_to_the_originals(monkeypatch):
    model = convolutional()
    model.graph.initializer.append(numpy_helper.from_array(normal(4, 3), "v"))
    model.graph.node.append(node("MatMul", ["row", "v"], ["second"]))
    model.graph.output.append(helper.make_tensor_value_info("second", 1, ["N", 3]))
    model = opened(model, output="z")
    original, errors = scores("model.onnx", output="second"), []
    for name in ("kept", "free"):
        Path(name).mkdir()
        second = scores(training(model).round(0, 100, Path(name)), output="second")
        errors.append(np.square(second - original).mean() / original.var(0).mean())
        monkeypatch.setattr("saecli.workflows.trainer.training.other_outputs", lambda _: {})
    assert errors[0] < 0.02 < errors[1] / 2


@pytest.mark.parametrize("head", ["Gemm", "MatMul", "Conv"])
@pytest.mark.parametrize("threat", [THREAT, None], ids=["attacked", "plain"])
def test_new_classes_are_learned_and_old_ones_kept_from_few_images(head, threat):
    grown = opened(with_more_classes(opened(convolutional(classes=2, head=head)), NAMES[2:]))
    assert np.mean(scores("model.onnx").argmax(1) == TEST.labels) <= 0.5
    trained = training(grown, threat, [2, 2, 40, 40], new_classes=2).round(0, 100, Path())
    assert np.array_equal(scores(trained).argmax(1), TEST.labels)


def test_a_new_label_of_a_multi_label_model_crosses_its_threshold_only_where_it_should():
    old = opened(linear(ROWS[:3], bias=-4), problem_type="multi-label")
    grown = opened(with_more_classes(old, NAMES[3:]), problem_type="multi-label")
    trained = training(grown, None, new_classes=1).round(0, 150, Path())
    assert np.array_equal(scores(trained) > 0, np.eye(4)[TEST.labels])


def test_a_killed_round_resumes_to_the_same_file():
    def kill(event):
        if isinstance(event, Progress) and event.done == 7 and event.total == 12:
            raise RuntimeError("killed")

    def two_rounds(work, listener):
        work.mkdir(exist_ok=True)
        rounds = training(model, listener=listener)
        assert rounds.estimate_seconds(10) > 0
        rounds.round(0, 10, work)
        return rounds.round(1, 12, work).read_bytes()

    model, events = opened(convolutional()), []
    with pytest.raises(RuntimeError, match="killed"):
        two_rounds(Path("killed"), kill)
    assert two_rounds(Path("killed"), events.append) == two_rounds(Path("whole"), ignore)
    assert Message("Resuming after step 7.") in events


@pytest.mark.parametrize(
    "change",
    [
        {"threat": THREAT.at(13)},
        {"threat": THREAT.with_(constraint=Sticker(share=0.1))},
        {"threat": THREAT.with_(channel=THREAT.channel.model_copy(update={"defense": "median"}))},
        {"threat": None},
        {"sizes": 21},
        {"new_classes": 1},
        {"seed": 1},
    ],
)
def test_a_checkpoint_of_other_work_is_not_resumed(change):
    model, events = opened(brittle()), []
    training(model).round(0, 2, Path())
    training(model, **change, listener=events.append).round(0, 2, Path())
    assert Message("Resuming after step 2.") not in events
    training(model, **change, listener=events.append).round(0, 2, Path())
    assert Message("Resuming after step 2.") in events


def test_the_cap_falls_on_the_large_classes():
    data = training_data(
        Outputs.of(opened(brittle())), (16, 16), arrows([3, 20, 200, 400], 0), TEST, None, 323
    )
    assert np.bincount(data.labelled.labels).tolist() == [3, 20, 150, 150]


def test_a_test_image_is_never_trained_on():
    own = arrows(5, 0)
    pixels, labels = np.concatenate([toy.pixels_of(own), PIXELS]), [*own.labels, *TEST.labels]
    mixed = saecli.ImageSet.from_arrays(pixels, labels, NAMES)
    data = training_data(Outputs.of(opened(brittle())), (16, 16), mixed, TEST, mixed, 1000)
    assert [part.rows.tolist() for part in data] == [[*range(20)]] * 2


def test_a_class_without_images_is_refused_by_name():
    with pytest.raises(saecli.InputError, match="no training images of down"):
        training_data(
            Outputs.of(opened(brittle())), (16, 16), arrows([5, 0, 5, 5], 0), TEST, None, 1000
        )


def test_images_of_other_classes_are_never_labelled():
    def with_others(images, count, seed):
        others = np.random.RandomState(seed).randint(0, 256, (count, 16, 16, 3), np.uint8)
        pixels = np.concatenate([toy.pixels_of(images), others])
        return saecli.ImageSet.from_arrays(pixels, [*images.labels, *[4] * count], [*NAMES, "dog"])

    test, train = with_others(arrows(10, 1), 120, 1), with_others(arrows(100, 0), 400, 0)
    labelled, unlabelled = training_data(
        Outputs.of(opened(brittle())), (16, 16), train, test, toy.pood(), 1000
    )
    assert (len(labelled), unlabelled.labels.tolist()) == (400, [4] * 250)


def test_a_step_takes_as_many_images_at_once_as_the_memory_holds(monkeypatch):
    model, sizes = opened(brittle()), []
    for free in (2**16, 2**30):
        monkeypatch.setattr("saecli.workflows.trainer.training.free_memory", lambda _, f=free: f)
        sizes.append(training(model)._loop(0, 2).micro_batch)
        assert training(model).round(0, 2, Path(str(free))).exists()
    assert sizes[0] < sizes[1] == 12


@pytest.mark.parametrize(("each", "held", "tried"), [(200, 20, 20), (20, 0, 10)])
def test_rounds_are_tried_on_training_images_that_are_held_out_if_enough_are(each, held, tried):
    images = toy.images(each)
    data, rehearsal = with_some_held_out(TrainingData(images, images))
    assert np.bincount(data.labelled.labels).tolist() == [each - held] * 6
    assert np.bincount(rehearsal.labels).tolist() == [tried] * 6
    for trained in data:
        assert np.isin(rehearsal.rows, trained.rows).any() == (not held)


def test_few_images_get_a_short_and_gentle_first_round():
    usual = Effort(2400, 3, 32, 15_000)
    few, many = usual.on(2000), usual.on(15_000)
    assert [(few.steps_in(n), few.rate_in(n)) for n in range(3)] == [
        (12 * 2000 / 32, 0.003),
        (1500, 0.006),
        (2400, 0.006),
    ]
    assert {(many.steps_in(n), many.rate_in(n)) for n in range(3)} == {(2400, 0.006)}
