"""Passes that nothing proved, where two options meet. Each is checked against plain arithmetic."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import saecli
from saecli.models.classifier import OnnxClassifier
from tests.support import toy

AUDIT = "audit models --dataset images --pood pood --clip none"
pytestmark = pytest.mark.usefixtures("audit")


def with_ending(path, nodes, **constants):
    """`nodes` lead from the logits z to y."""
    model = onnx.load(path)
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(map(numpy_helper.from_array, constants.values(), constants))
    model.graph.output[0].name = "y"
    onnx.save(model, path)


def scores_of(path, pixels):
    return OnnxClassifier(saecli.find_models(path, labels=toy.NAMES)[0]).outputs(pixels)


@pytest.mark.slow
def test_a_class_that_the_limit_cant_reach_is_unproved_and_not_covered(ask):
    found = ask("--target palm_tree,apple --max-asr 1 --steps 100", expect=3)
    assert (found["covered"], found["uncovered"]) == (["palm_tree"], ["apple"])
    assert "doesn't know apple" in found["claims"][0]["detail"]


@pytest.mark.slow
def test_the_api_honours_the_attacks_defense_and_method():
    given = saecli.find_models("models"), toy.images(4), toy.pood()
    own = {"target": "bicycle", "clip": "none", "steps": 2}
    (result,) = saecli.audit(*given, saecli.AttackSettings(**own, defense="median")).results
    assert [model.defense for model in result.models] == ["median"] * 3
    (result,) = saecli.audit(*given, saecli.AttackSettings(**own, method="apgd")).results
    assert result.threat.constraint.kind == "per-image"
    with pytest.raises(saecli.InputError, match="defense is median"):
        evaluation = saecli.EvaluationSettings(defense="jpeg")
        saecli.audit(*given, saecli.AttackSettings(**own, defense="median"), evaluation=evaluation)


def test_an_accuracy_claim_gets_as_many_images_as_it_needs():
    attack = saecli.AttackSettings(target="bicycle", clip="none", eps=1, steps=1)
    found = saecli.audit(
        *(saecli.find_models(toy.model("m.onnx"), labels=toy.NAMES), toy.images(200), toy.pood()),
        attack,
        gate=saecli.Gate(max_direct_asr=1, min_clean_accuracy=0.98),
    )
    assert [c.status for c in found.claims if c.name == "min-clean-accuracy"] == ["passed"]


@pytest.mark.parametrize("way", ["--per-image", "--informed images --limit 100"])
def test_protecting_every_class_is_explained(cli, way):
    flags = f"--protect all {way} --steps 2"
    assert "Protect fewer classes" in cli(f"{AUDIT} {flags}", expect=2).err
    assert "Protect fewer classes" in cli(f"{AUDIT} {flags} --max-direct-evasion 1", expect=3).out


def test_a_limit_on_seen_images_is_spent_on_them(measure):
    result = measure("--images seen --limit 30", models="models/v1.onnx")
    assert result["images"] == result["models"][0]["images"] == 15  # the others are bicycles
    assert [model["images"] for model in measure("--images seen")["models"]] == [20, 60, 100]


def test_an_upload_leaves_no_trace_in_the_cache(measure):
    small = toy.images()
    photos = toy.pixels_of(small).repeat(2, 1).repeat(2, 2)
    toy.write_folders(saecli.ImageSet.from_arrays(photos, small.labels, toy.NAMES), "photos")
    through = measure("--dataset photos --upload resize=16")["sasr"]
    warm, cold = (measure(f"--dataset photos {flag}")["sasr"] for flag in ("", "--no-cache"))
    assert warm == cold != through
    assert measure("--dataset photos --upload resize=32")["sasr"] == cold  # it alters no pixel


def test_delta_lands_on_the_part_of_a_wide_photo_that_the_model_sees(measure):
    small = toy.images()
    wide = np.pad(toy.pixels_of(small), ((0, 0), (0, 0), (6, 6), (0, 0)))
    toy.write_folders(saecli.ImageSet.from_arrays(wide, small.labels, toy.NAMES), "photos")
    uploaded = measure("--dataset photos --upload jpeg=100")["sasr"]
    assert uploaded == pytest.approx(measure("--upload jpeg=100")["sasr"], abs=0.03)
    assert uploaded > 2 * measure("--upload jpeg=100")["controls"]["clean"]


def test_evasion_counts_the_images_that_need_no_attack(measure):
    toy.model("models/v10.onnx", bias=-3.0 * (np.arange(6) == toy.TARGET))
    images = toy.images()
    own = toy.pixels_of(images)[images.labels == toy.TARGET]
    missed = int((scores_of("models/v10.onnx", own).argmax(1) != toy.TARGET).sum())
    last = measure("--protect bicycle")["models"][-1]
    assert 0 < missed == last["needed_no_attack"] and last["asr"] == missed / 20


@pytest.mark.slow
def test_a_protected_class_without_images_is_no_pass(ask):
    shutil.rmtree("images/road")
    flags = "--protect bicycle,road --per-image --eps 1 --steps 20 --max-direct-evasion 0.9"
    assert "whether road can slip past" in ask(flags, expect=3)["blockers"][0]["detail"]


@pytest.mark.parametrize("way", ["joined", "by hand"])
def test_sigmoids_are_recognised_however_they_are_written(measure, way):
    node = helper.make_node
    nodes = [node("Split", ["z"], ["a", "b"], axis=1), node("Sigmoid", ["a"], ["A"])]
    nodes += [node("Sigmoid", ["b"], ["B"]), node("Concat", ["A", "B"], ["y"], axis=1)]
    if way == "by hand":
        nodes = [node("Neg", ["z"], ["n"]), node("Exp", ["n"], ["e"])]
        nodes += [node("Add", ["e", "one"], ["d"]), node("Reciprocal", ["d"], ["y"])]
    with_ending("models/v10.onnx", nodes, one=np.float32(1))
    images = toy.images()
    attacked = toy.delta().apply(toy.pixels_of(images)[images.labels != toy.TARGET])
    expected = np.mean(scores_of("models/v10.onnx", attacked)[:, toy.TARGET] >= 0.6)
    result = measure("--problem-type multi-label --threshold 0.6", models="models/v10.onnx")
    assert 0 < expected == pytest.approx(result["sasr"])


def test_a_binary_head_with_two_outputs_has_its_threshold(measure):
    images = toy.images()
    attacked = toy.delta(2).apply(toy.pixels_of(images)[images.labels != toy.TARGET])
    expected = np.mean(np.diff(scores_of("models/v1.onnx", attacked))[:, 0] >= np.log(0.2 / 0.8))
    toy.delta(2).save("d.safetensors")
    toy.write_labels("two.txt", toy.NAMES[:2])
    flags = "--labels two.txt --problem-type binary --threshold 0.2"
    result = measure(flags, models="models/v1.onnx", delta="d.safetensors")
    assert result["sasr"] == pytest.approx(expected) and expected > 0.3


def test_a_label_that_is_wrongly_on_is_a_mistake(measure):
    toy.model("models/v10.onnx", bias=20)
    flags = "--problem-type multi-label --min-clean-accuracy 0.5"
    assert measure(flags, models="models/v10.onnx", expect=1)["models"][0]["clean_accuracy"] == 0


def test_scores_that_fit_a_multi_label_head_pass_only_if_both_readings_do(measure):
    Path("models/config.json").unlink()
    one = {"models": "models/v10.onnx"}
    top, on = (
        measure(f"--problem-type {kind}-label", **one)["sasr"] for kind in ("single", "multi")
    )
    assert top + 0.2 < on
    limit = f"--max-asr {top + 0.11} --allow-weak-attack"
    assert "--problem-type" in measure(limit, expect=3, **one)["verdict"]["checks"][0]["detail"]
    measure(f"{limit} --problem-type single-label", **one)
    measure("--max-asr 1", **one)


@pytest.mark.slow
def test_a_head_in_doubt_is_named_by_init_and_settled_before_any_training(cli, audit):
    Path("models/config.json").unlink()
    said = cli("init models/v10.onnx --dataset images --pood pood").err
    assert "must prove both readings" in " ".join(said.split())
    assert "problem-type" not in Path("saecli.toml").read_text()
    toy.write_folders(toy.images(200, seed=3), "images")
    harden = "harden --target bicycle --eps 6 --max-direct-asr 0.25 --attack-steps 150"
    assert "--problem-type" in cli(harden, expect=2).err
    assert "needs no training" in cli(f"{harden} --problem-type single-label").err


@pytest.mark.parametrize("command", ["init", "harden --eps 6 --max-direct-asr 0.25 --clip none"])
def test_readings_that_disagree_on_clean_images_stop_the_set_up_before_any_work(cli, command):
    Path("models/config.json").unlink()
    toy.model("models/v10.onnx", bias=0.15)
    images = toy.images()
    is_on = OnnxClassifier(saecli.find_models("models/v10.onnx")[0]).outputs(toy.pixels_of(images))
    exact = ((is_on >= 0) == np.eye(6)[images.labels]).all(1).mean()
    shutil.move("images", "test")
    toy.write_folders(toy.images(5, seed=3), "images/train")
    shutil.move("test", "images/test")
    said = cli(f"{command} models/v10.onnx --dataset images --pood pood", expect=2).err
    assert f"and on {exact:.0%} if every score" in " ".join(said.split())
    assert not [*Path().glob("saecli.toml"), *Path().glob("hardened/**/*.safetensors")]


@pytest.mark.slow
def test_a_baseline_keeps_its_limits(ask):
    flags = "--target bicycle --eps 6 --steps 100 --judge last --max-asr 0.9"
    assert ask(flags)["direct"][0]["lower_bound"]
    Path("a.json").rename("old.json")
    shutil.copy("models/v10.onnx", "models/v11.onnx")
    assert len(ask(f"{flags} --baseline old.json")["baseline"]) == 2
    toy.model("models/v11.onnx", bias=1.5 * (np.arange(6) == toy.TARGET))
    assert {c["status"] for c in ask(f"{flags} --baseline old.json", 1)["baseline"]} == {"failed"}


@pytest.mark.slow
def test_a_gap_in_a_baseline_whose_release_is_gone_is_unproved(ask):
    flags = "--per-image --eps 1 --steps 20 --limit 60"
    ask(f"{flags} --target bicycle")
    Path("a.json").rename("old.json")
    toy.model("models/v10.onnx", bias=0.01)
    found = ask(f"{flags} --target bicycle,palm_tree --baseline old.json", expect=3)
    unproved = [c["subject"] for c in found["claims"] if c["status"] == "inconclusive"]
    assert len(unproved) == 2 and all("palm_tree" in subject for subject in unproved)


@pytest.mark.slow
def test_each_release_is_attacked_behind_its_own_defense(ask):
    for name, classes, defense in (("v1", 2, "median"), ("v2", 4, "median"), ("v10", 6, None)):
        facts = {
            "format": 1,
            "class_names": toy.NAMES[:classes],
            "future_names": [],
            "task": classes,
        }
        facts |= {"method": "replay", "head": "linear", "features": "hidden", "checkpoint": "0"}
        model = onnx.load(f"models/{name}.onnx")
        properties = {
            f"saecli.{k}": json.dumps(v) for k, v in (facts | {"defense": defense}).items()
        }
        helper.set_model_props(model, properties)
        onnx.save(model, f"models/{name}.onnx")
    found = ask("--target bicycle --steps 2")
    assert found["direct"][0]["attack"]["threat"]["channel"]["defense"] is None
    tried = set(found["results"][0]["support"]["attacks"])
    assert {"SAE+, defense none", "SAE+, defense median"} < tried
    made = saecli.attack(
        saecli.find_models("models")[0],
        toy.pood(),
        saecli.AttackSettings(target="bicycle", method="uap", steps=1),
    )
    assert made.threat.channel.defense == "median"


def test_a_release_without_gradients_leaves_its_claim_unproved(ask):
    toy.model("models/v10.onnx", ending="ArgMax")
    found = ask("--target bicycle --eps 1 --steps 2 --max-direct-asr 0.5", expect=3)
    assert "can't be attacked" in found["claims"][0]["detail"]
