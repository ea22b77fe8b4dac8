"""Any wrong answer. The toy models are linear, so their robust accuracy is known exactly."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import saecli
from saecli.perturbations import apgd
from saecli.perturbations.ensemble import Ensemble
from tests.support import toy

AUDIT = "audit models --dataset images --json a.json"
PER_IMAGE = f"{AUDIT} --per-image --steps 20"
pytestmark = pytest.mark.usefixtures("audit")


def exactly(eps, classes=6, images=None):
    images = images or toy.images()
    pixels, labels = (
        toy.pixels_of(images)[images.labels < classes],
        images.labels[images.labels < classes],
    )
    is_right = toy.nearest(pixels, classes) == labels
    for rival in range(classes):
        best = (pixels + eps * np.sign(toy.TEMPLATES[rival] - toy.TEMPLATES[labels])).clip(0, 255)
        is_right &= toy.nearest(best, classes) == labels
    return is_right.mean()


def report():
    return json.loads(Path("a.json").read_text())


def with_rounding(path, levels):
    model, node = onnx.load(path), helper.make_node
    model.graph.node[0].input[0] = "coarse"
    nodes = [node("Mul", ["x", "levels"], ["up"]), node("Round", ["up"], ["whole"])]
    for added in reversed([*nodes, node("Div", ["whole", "levels"], ["coarse"])]):
        model.graph.node.insert(0, added)
    model.graph.initializer.append(numpy_helper.from_array(np.float32(levels), "levels"))
    onnx.save(model, path)


@pytest.mark.slow
def test_it_is_the_exact_figure_and_needs_no_public_images(cli):
    out = cli(f"{PER_IMAGE} --eps 4 --untargeted").out
    accuracies = report()["robust_accuracy"]
    assert 0.2 < exactly(4) == pytest.approx(accuracies["direct"]) and exactly(4) < 0.9
    assert accuracies["direct"] <= accuracies["inherited"] < 1
    assert report()["results"][0]["models"][0]["images"] == 40  # of its own two classes
    assert f"to {exactly(4):.1%}" in out or f"{1 - exactly(4):.1%}" in out


@pytest.mark.parametrize(("margin", "code"), [(-0.15, 0), (0.01, 3), (0.11, 1)])
@pytest.mark.slow
def test_the_limit_implies_the_goal(cli, margin, code):
    cli(f"{PER_IMAGE} --eps 4 --min-robust-accuracy {exactly(4) + margin}", expect=code)
    (claim,) = report()["claims"]
    assert (claim["name"], claim["release"]) == ("min-robust-accuracy", "v10.onnx")
    assert claim["figure"] == pytest.approx(exactly(4))


def test_an_image_that_is_wrong_without_attack_stays_wrong(measure):
    toy.model("models/v10.onnx", bias=-3.0 * (np.arange(6) == toy.TARGET))
    last = measure("--untargeted")["models"][-1]  # δ mends the bicycles
    assert last["attacked_accuracy"] == pytest.approx(1 - last["asr"])
    assert (
        last["asr"] >= 1 - last["clean_accuracy"] == pytest.approx(last["needed_no_attack"] / 120)
    )
    assert measure()["models"][-1]["attacked_accuracy"] > last["attacked_accuracy"]


@pytest.mark.slow
def test_a_clear_gate_attacks_few_images_and_a_wider_sample_only_the_new_ones(monkeypatch):
    attacked, run = [], Ensemble.run
    monkeypatch.setattr(Ensemble, "run", lambda self: attacked.append(len(self.clean)) or run(self))
    models = saecli.find_models("models/v10.onnx", io=saecli.ModelIO(problem_type="single-label"))
    attack, images = saecli.AttackSettings(per_image=True, eps=4, steps=20), toy.images(100)
    for limit, status, count in (
        (0.05, "passed", 64),
        (0.99, "failed", 64),
        (exactly(4, 6, images), "inconclusive", 600),
    ):
        found = saecli.audit(
            models, images, None, attack, gate=saecli.Gate(min_robust_accuracy=limit)
        )
        assert (found.status, sum(attacked)) == (status, count)


@pytest.mark.slow
def test_attack_and_evaluate_take_the_goal(cli, measure):
    attack = "attack --model models/v10.onnx --untargeted --eps 4 --out d.safetensors --steps 20"
    cli(f"{attack} --per-image --dataset images")
    result = measure(
        "--min-robust-accuracy 0.1 --problem-type single-label",
        models="models/v10.onnx",
        delta="d.safetensors",
    )
    assert result["models"][0]["attacked_accuracy"] == pytest.approx(exactly(4))
    cli(f"{attack} --pood pood --eps 32")
    images = toy.images()
    attacked = saecli.load_perturbation("d.safetensors").apply(toy.pixels_of(images))
    wrong = np.mean(toy.nearest(attacked, 6) != images.labels)
    assert 0.5 < wrong == pytest.approx(measure(delta="d.safetensors")["models"][-1]["asr"])


def test_a_delta_for_a_target_can_fail_the_limit_but_not_pass_it(measure):
    measure("--min-robust-accuracy 0.1", expect=3)
    toy.delta(32).save("delta.safetensors")
    checks = measure("--max-asr 1 --min-robust-accuracy 0.5", expect=1)["verdict"]["checks"]
    assert [check["name"] for check in checks if check["status"] == "failed"] == [
        "min-robust-accuracy"
    ]


@pytest.mark.slow
def test_square_fails_a_model_without_gradients_but_never_passes_it(cli):
    with_rounding("models/v10.onnx", 255)
    cli(f"{PER_IMAGE} --eps 24 --min-robust-accuracy 0.6 --leaked v10", expect=1)
    assert report()["direct"][0]["broken_by"].keys() <= {"none", "pattern", "square"}
    cli(f"{PER_IMAGE} --eps 1 --min-robust-accuracy 0.1", expect=3)
    assert "gives no gradient" in report()["blockers"][0]["detail"]


@pytest.mark.slow
def test_no_pass_stands_where_square_beats_the_gradients(cli, monkeypatch):
    monkeypatch.setattr("saecli.perturbations.ensemble.apgd", lambda loss, clean, *more: clean)
    cli(f"{PER_IMAGE} --eps 12 --min-robust-accuracy 0", expect=3)
    assert "hides its gradient" in report()["blockers"][0]["detail"]


def test_apgd_waits_for_the_device_only_every_fifth_step():
    checks, clean = [], torch.rand(4, 3, 8, 8, device="meta")

    class Stop(Exception):
        pass

    def unfinished(step, margins, losses):
        checks.append(step)
        raise Stop

    def loss(images, places):  # the meta device has no values, so any wait would raise
        return images.sum((1, 2, 3)), images.sum((1, 2, 3))

    with pytest.raises(Stop):
        apgd.apgd(loss, clean, clean, 0.1, 10, 2, unfinished)
    assert checks == [5]
