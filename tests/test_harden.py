import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime import quantization
from saecli.evaluation.lineup import Lineup

import saecli
from saecli.attacks.forms import Added
from saecli.threats.constraints import DeltaPerImage, Sticker
from saecli.threats.goals import Evasion
from saecli.threats.threat import Threat
from saecli.workflows.retrain.accuracy import compare_accuracy
from saecli.workflows.retrain.bank import suits_a_bank
from saecli.workflows.retrain.material import gather
from saecli.workflows.retrain.opponents import shared_shapes
from saecli.workflows.retrain.settings import Effort
from saecli.workflows.retrain.training import Training
from tests.support import toy
from tests.support.graphs import graph

HARDEN = "harden models --dataset images --pood pood --clip none --out hard.onnx --json h.json"
BRIEF = f"{HARDEN} --target left --eps 12 --max-direct-asr 0.3 --attack-steps 20"
NAMES = ["up", "down", "left", "right"]
_HALF = np.outer(np.repeat([1, -1], 8), np.ones(16))
SHAPES = np.stack([_HALF, -_HALF, _HALF.T, -_HALF.T])


def arrows(per_class, seed):
    """A mirrored left is a right."""
    labels = np.tile(np.arange(4), per_class)
    noise = np.random.RandomState(seed).normal(0, 8, (len(labels), 16, 16, 3))
    pixels = (128 + 50 * SHAPES[labels, ..., None] + noise).round().astype(np.uint8)
    return saecli.ImageSet.from_arrays(pixels, labels, NAMES)


def brittle(path, ending=None, in_nodes=False):
    """It knows the shapes, but a faint tint makes it answer left."""
    rows = SHAPES[:, None].repeat(3, 1) / 16
    rows[2] += np.array([1, 0, -1])[:, None, None]
    weights = {"w": rows.reshape(4, -1).T.astype("f"), "b": np.full(4, -4, "f")}
    nodes = [
        helper.make_node("Flatten", ["x"], ["row"]),
        helper.make_node("Gemm", ["row", "w", "b"], ["z"]),
        *([helper.make_node(ending, ["z"], ["y"])] if ending else []),
    ]
    if in_nodes:
        for name in list(weights):
            value = numpy_helper.from_array(weights.pop(name))
            nodes.insert(0, helper.make_node("Constant", [], [name], value=value))
    model = graph(nodes, weights)
    helper.set_model_props(model, {"owner": "vision team"})
    onnx.save(model, path)
    return model


def outputs(path, pixels):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {"x": pixels.transpose(0, 3, 1, 2).astype("f") / 255})[0]


def best_asr(path, eps):
    """Under the δ that most raises left over each rival in turn."""
    test, basis = arrows(25, 1), np.eye(768).reshape(-1, 16, 16, 3) * 255
    slopes = outputs(path, basis) - outputs(path, 0 * basis[:1])
    signs = [np.sign(slopes[:, 2] - slopes[:, rival]).reshape(16, 16, 3) for rival in (0, 1, 3)]
    others = toy.pixels_of(test)[test.labels != 2]
    return max(np.mean(outputs(path, others + eps * sign).argmax(1) == 2) for sign in signs)


@pytest.fixture(autouse=True)
def world(monkeypatch):
    Path("models").mkdir()
    toy.write_labels("models/labels.txt", NAMES)
    brittle("models/v1.onnx")
    brittle("models/v2.onnx")
    toy.write_folders(arrows(20, 0), "images/train")
    toy.write_folders(arrows(25, 1), "images/test")
    toy.write_folders(toy.pood(), "pood")
    monkeypatch.setattr(
        "saecli.workflows.retrain.harden.effort_for", lambda *_: Effort(400, 3, 16, 1000)
    )
    monkeypatch.setattr("saecli.workflows.audit.ensemble.FEWEST_SHARE", 1 / 30)
    monkeypatch.setattr("saecli.workflows.retrain.examiner.CHECK_STEPS", 20)


def report():
    return json.loads(Path("h.json").read_text())


@pytest.mark.slow
def test_hardening_turns_a_failed_gate_green_and_changes_only_the_weights(cli):
    original = Path("models/v2.onnx").read_bytes()
    outcome = cli(BRIEF)
    assert (report()["before"]["status"], report()["status"]) == ("failed", "passed")
    assert best_asr("models/v2.onnx", 12) == 1 and best_asr("hard.onnx", 12) <= 0.3
    test = arrows(25, 1)
    accuracy = np.mean(outputs("hard.onnx", toy.pixels_of(test)).argmax(1) == test.labels)
    assert report()["hardening"]["accuracy"] == {"before": 1, "after": accuracy} and accuracy == 1
    assert "Passed: hard.onnx meets the limits" in outcome.out
    assert "<th>Before</th>" in Path("hard-work/report.html").read_text().replace(" scope=col", "")

    assert Path("models/v2.onnx").read_bytes() == original
    model, hardened = onnx.load("models/v2.onnx"), onnx.load("hard.onnx")
    for old, new in zip(model.graph.initializer, hardened.graph.initializer, strict=True):
        new.CopyFrom(old)
    assert hardened == model
    first = Path("hard.onnx").read_bytes()
    repeated = cli(BRIEF).err
    assert "Round 1: training" in outcome.err and "Round 1: training" not in repeated
    assert "Resuming after step 400" in repeated and Path("hard.onnx").read_bytes() == first
    audit_again(cli, outcome)


def audit_again(cli, outcome):
    """Runs the command that harden printed, which must ask harden's own questions."""
    command = " ".join(outcome.out.partition("To audit it again: saecli ")[2].split())
    cli(f"{command} --json again.json")
    audits = report(), json.loads(Path("again.json").read_text())
    first, again = ([(q["threat"], q["status"]) for q in audit["questions"]] for audit in audits)
    assert again == first


@pytest.mark.slow
def test_limits_that_cant_be_met_give_the_largest_budget_at_which_they_are(cli):
    Path("hard.onnx").write_bytes(b"an earlier, good one")
    out = cli(f"{BRIEF} --steps 1", expect=1).out
    assert Path("hard.onnx").read_bytes() == b"an earlier, good one" and "Don't ship" in out
    eps = report()["hardening"]["largest_passing_eps"]
    assert best_asr("hard-work/hard.onnx", eps) <= 0.3 < best_asr("hard-work/hard.onnx", eps + 2)
    assert f"meets them at ε {eps}" in out


@pytest.mark.slow
def test_a_multi_label_model_in_constant_nodes_keeps_its_thresholds(cli):
    brittle("models/v2.onnx", "Sigmoid", in_nodes=True)
    Path("models/v1.onnx").unlink()
    cli(f"{BRIEF.replace('--eps 12', '--eps 4')} --problem-type multi-label")
    assert report()["before"]["status"] == "failed"
    test = arrows(25, 1)
    assert ((outputs("hard.onnx", toy.pixels_of(test)) > 0.5) == np.eye(4)[test.labels]).all()


@pytest.mark.slow
def test_without_limits_the_inherited_rate_must_halve(cli):
    cli(f"{HARDEN} --target left --eps 12 --attack-steps 20")
    assert report()["settings"]["gate"]["max_asr"] == report()["before"]["questions"][0]["rate"] / 2


@pytest.mark.slow
def test_a_large_inherited_budget_is_met_with_a_bank_that_fewer_steps_shorten(cli):
    command = f"{HARDEN} --target left --eps 20 --max-asr 0.3 --attack-steps 20"
    cli(f"{command} --steps 100 --out short.onnx", expect=None)
    cli(command)
    assert report()["before"]["questions"][0]["rate"] == 1
    assert [len(list(Path(f"{name}-work/bank").iterdir())) for name in ("short", "hard")] == [2, 8]
    test, tint = arrows(25, 1), 20 * np.array([1, 0, -1])  # the best δ against the original
    tinted = toy.pixels_of(test)[test.labels != 2] + tint
    rates = [
        np.mean(outputs(path, tinted).argmax(1) == 2) for path in ("models/v2.onnx", "hard.onnx")
    ]
    assert rates[0] == 1 and rates[1] <= 0.3


def test_a_bank_is_never_all_that_stands_against_an_attacker_who_adapts():
    inherited = Threat.of_paper("left", 32)
    assert suits_a_bank([inherited.at(8), inherited, Threat.of_paper("up", 32, "informed")])
    assert not suits_a_bank([inherited.at(16)])
    for other in (
        Threat.of_paper("left", 32, "direct"),
        inherited.with_(goal=Evasion(classes=("up",))),
        inherited.with_(constraint=DeltaPerImage(eps=32)),
        inherited.with_(constraint=Sticker(share=0.1)),
    ):
        assert not suits_a_bank([inherited, other])


@pytest.mark.slow
@pytest.mark.parametrize(
    "threat",
    [
        "--protect up --eps 12 --max-direct-evasion 0.4 --attack-steps 20",
        "--target left --patch 25% --max-direct-asr 0.3 --attack-steps 100",
        "--target left --per-image --eps 8 --max-direct-asr 0.3 --attack-steps 20",
    ],
)
def test_it_trains_against_the_threat_that_was_asked(cli, threat):
    audit_again(cli, cli(f"{HARDEN} {threat}"))
    assert report()["before"]["status"] == "failed"


def test_one_damaged_class_fails_though_the_average_is_allowed():
    model = brittle("worse.onnx")
    bias = numpy_helper.from_array(np.float32([-4, -50, -4, -4]), "b")
    model.graph.initializer[1].CopyFrom(bias)
    onnx.save(model, "worse.onnx")
    pair = saecli.find_models("models/v2.onnx", "worse.onnx", labels=NAMES)
    lineup = Lineup(pair, arrows(25, 1), (16, 16), saecli.EvaluationSettings(), False, "cpu", id)
    accuracy = compare_accuracy(lineup)
    assert accuracy.overall == (1, 0.75) and accuracy.damaged == {"down": (1, 0)}
    assert [check.status for check in accuracy.checks(0.3)] == ["passed", "failed"]
    assert accuracy.checks(0.03)[0].status == "failed"


def test_a_class_without_images_would_be_forgotten(cli):
    shutil.rmtree("images/train/down")
    assert "no training images of down" in cli(HARDEN, expect=2).err
    assert not list(Path().glob("hard*"))


def test_what_cant_be_done_is_refused_before_any_work(cli):
    assert "overwritten" in cli(f"{HARDEN} --out models/v2.onnx", expect=2).err
    assert "taken for a release" in cli(f"{HARDEN} --out models/hard.onnx", expect=2).err
    quantization.quantize_dynamic("models/v2.onnx", "models/v3.onnx", reduce_range=True)
    assert "it is quantised" in cli(HARDEN, expect=2).err
    assert not list(Path().glob("hard*"))


def test_images_of_other_classes_are_checked_in_the_audits_proportion_and_never_trained_on():
    def with_others(images, count, seed):
        others = np.random.RandomState(seed).randint(0, 256, (count, 16, 16, 3), np.uint8)
        pixels = np.concatenate([toy.pixels_of(images), others])
        return saecli.ImageSet.from_arrays(pixels, [*images.labels, *[4] * count], [*NAMES, "dog"])

    models = saecli.find_models("models/v2.onnx", labels=NAMES)
    test, train = with_others(arrows(10, 1), 120, 1), with_others(arrows(50, 0), 400, 0)
    lineup = Lineup(models, test, (16, 16), saecli.EvaluationSettings(), False, "cpu", id)
    labelled, validation, unlabelled = gather(train, toy.pood(), lineup, 1000)
    assert np.bincount(validation.labels).tolist() == [5, 5, 5, 5, 60]
    assert (len(labelled), unlabelled.labels.tolist()) == (180, [4] * 250)
    assert len({*labelled.rows, *validation.rows, *unlabelled.rows}) == 180 + 80 + 250


@pytest.mark.parametrize(("kept", "budgets"), [(100, [17, 22]), (5, [14, 17])])
def test_a_memory_of_old_classes_is_trained_with_half_the_margin(tmp_path, kept, budgets):
    train = arrows(100, 0)
    train = train.select((train.labels > 1) | (np.arange(400) < 4 * kept))
    models = saecli.find_models("models/v2.onnx", labels=NAMES)
    lineup = Lineup(models, arrows(10, 1), (16, 16), saecli.EvaluationSettings(), False, "cpu", id)
    material, threat = gather(train, toy.pood(), lineup, 1000), Threat.of_paper("left", 12)
    effort, attack = Effort(1, 2, 8, 1000), saecli.AttackSettings()
    training = Training(lineup, material, threat, (), effort, attack, torch.device("cpu"), id)
    for number, eps in enumerate(budgets):
        training.round(number, 1, tmp_path)
        assert training.learner.form.eps == eps


@pytest.mark.parametrize(
    ("side", "tiles"), [(32, [32] * 5), (224, [32, 112, 224, 32, 32])], ids=["thumbnail", "photo"]
)
def test_photos_are_trained_against_the_tiles_that_audits_use(side, tiles):
    assert shared_shapes(Added((side, side), 8)) == [(3, tile, tile) for tile in tiles]


@pytest.mark.slow
def test_training_stops_once_enough_held_out_images_show_the_limit_met(cli, monkeypatch):
    """The first 256 of them can't show a rate below 3%, even without a hit."""
    monkeypatch.setattr("saecli.workflows.retrain.material.VALIDATION_SHARE", 0.75)
    toy.write_folders(arrows(200, 2), "images/train")
    toy.write_folders(arrows(100, 1), "images/test")
    cli(BRIEF.replace("0.3", "0.03"))
    assert report()["hardening"]["steps"] == 400 and not Path("hard-work/round-2.onnx").exists()
