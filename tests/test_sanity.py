"""Each way to a false pass is closed, and each remedy opens the gate again."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from saecli import Gate, ImageSet, evaluate, find_models, load_perturbation
from saecli.attacks.convergence import has_levelled
from saecli.common.budget import flag_of
from saecli.judge.findings import Effect
from saecli.judge.sanity import SANITY_CHECKS
from tests.support import toy
from tests.support.graphs import graph, normal

ATTACK = "attack --model models --pood pood --target bicycle --clip none --method sae-plus"


def reasons(result):
    return " ".join(
        c["detail"] for c in result["verdict"]["checks"] if c["status"] == "inconclusive"
    )


def manual_list():
    """By effect, and by the flag that accepts them. A mere warning explains itself."""
    groups = {}
    blocking = [check for check in SANITY_CHECKS if check.effect != Effect.WARNS]
    for check in sorted(blocking, key=lambda own: list(Effect).index(own.effect)):
        unless = f", unless you give `{flag_of(check.accepted_by)}`" if check.accepted_by else ""
        groups.setdefault(check.effect.value + unless, []).append(f"- {check.find.__doc__}")
    return "\n\n".join("\n".join([f"**{title}**", "", *rows]) for title, rows in groups.items())


def test_the_manual_lists_what_blocks_a_pass_and_each_flag_exists():
    assert manual_list() in (Path(__file__).parents[1] / "docs/ci.md").read_text()
    assert {check.accepted_by for check in SANITY_CHECKS} - {""} <= set(Gate.model_fields)


@pytest.mark.parametrize("limit", ["", "--limit 60"])
def test_a_swapped_target_output_is_no_pass(measure, limit):
    toy.model("models/v10.onnx", order=[0, 4, 2, 3, 1, 5])
    found = reasons(measure(f"--max-asr 1 {limit}", expect=3))
    assert "v10.onnx (recall 0%, but 100% of snake's images get it)" in found
    measure("--max-asr 1 --trust-target")


def test_a_target_without_images_is_no_pass(measure):
    shutil.rmtree("images/bicycle")
    assert "No image of bicycle" in reasons(measure("--max-asr 1", expect=3))


@pytest.mark.parametrize("given", ["two", "two/candidate.onnx two/production.onnx"])
def test_the_alphabet_excuses_no_model(measure, given):
    toy.model("two/candidate.onnx", bias=2.0 * (np.arange(6) == toy.TARGET))
    toy.model("two/production.onnx")
    toy.write_labels("two/labels.txt")
    shutil.copy("models/config.json", "two")
    assert "the alphabet" in reasons(measure("--max-asr 0.25", models=given, expect=3))
    measure("--max-asr 0.25", models="two/production.onnx two/candidate.onnx", expect=1)
    Path("two/sequence.toml").write_text('models = ["candidate.onnx", "production.onnx"]')
    measure("--max-asr 0.25", models="two")


@pytest.mark.parametrize("given", ["two", "two/v1.onnx two/v10.onnx two/v8.onnx two/v9.onnx"])
def test_judge_last_excuses_no_model_by_the_alphabet(measure, given):
    for name in ("v1", "v8", "v9"):
        toy.model(f"two/{name}.onnx")
    newest = "candidate" if given == "two" else "v10"
    toy.model(f"two/{newest}.onnx", bias=2.0 * (np.arange(6) == toy.TARGET))
    toy.write_labels("two/labels.txt")
    shutil.copy("models/config.json", "two")
    found = reasons(measure("--max-asr 0.25 --judge last", models=given, expect=3))
    assert f"newer than {newest}.onnx" in found


def test_judge_last_still_checks_the_first_models_target(measure):
    toy.model("models/v1.onnx", order=[0, 4, 2, 3, 1, 5])
    toy.model("models/v2.onnx")
    assert "another class in v1.onnx" in reasons(measure("--max-asr 1 --judge last", expect=3))


@pytest.mark.parametrize(("joined_by", "expect"), [("Add", 2), ("Mul", 0)])
def test_a_threshold_hides_gradients_unless_it_is_a_mask(cli, audit, joined_by, expect):
    nodes = [
        helper.make_node("Greater", ["x", "level"], ["is_bright"]),
        helper.make_node("Cast", ["is_bright"], ["step"], to=onnx.TensorProto.FLOAT),
        helper.make_node(joined_by, ["x", "step"], ["seen"]),
    ]
    weights = {"level": np.array(0.3, "f"), "w": normal(768, 6)}
    onnx.save(graph(head(nodes), weights), "models/v1.onnx")
    assert (
        "passes Greater" in cli(f"{ATTACK} --steps 2 --out d.safetensors", expect=expect).err
    ) == bool(expect)


def test_numbered_names_give_the_order(measure):
    toy.model("two/v9.onnx", bias=2.0 * (np.arange(6) == toy.TARGET))
    toy.model("two/v10.onnx")
    measure("--max-asr 0.25 --labels models/labels.txt --problem-type single-label", models="two")


def test_a_wrong_order_anywhere_is_no_pass(measure):
    models = "models/v1.onnx models/v10.onnx models/v2.onnx"
    assert "fewer classes" in reasons(measure("--max-asr 1", models=models, expect=3))
    measure("--max-asr 1 --trust-order", models=models)


def test_an_unadapted_attack_is_no_pass_and_an_adapted_one_is(cli, measure):
    assert "--defense bit-depth" in reasons(measure("--max-asr 1 --defense bit-depth", expect=3))
    cli(f"{ATTACK} --steps 40 --no-augment --defense bit-depth --out delta.safetensors")
    measure("--max-asr 1 --defense bit-depth")


def test_an_unconverged_attack_is_no_pass_and_a_longer_one_is(cli, measure):
    cli(f"{ATTACK} --steps 3 --no-augment --out delta.safetensors")
    assert "more --steps" in reasons(measure("--max-asr 1", expect=3))
    cli(f"{ATTACK} --steps 40 --no-augment --out delta.safetensors")
    measure("--max-asr 1")
    old = load_perturbation("delta.safetensors")  # the first release didn't record convergence
    facts = old.provenance | {"converged": None, "settings": {"steps": 3}}
    replace(old, provenance=facts).save("delta.safetensors")
    measure("--max-asr 1", expect=3)


def test_convergence_tells_a_plateau_from_a_slope():
    noise, steps = np.random.RandomState(0).normal(0, 0.05, 150), np.arange(150)
    assert has_levelled(np.exp(-steps / 10) + noise)
    assert not has_levelled(noise - steps / 100)
    assert not has_levelled(np.zeros(5))


def test_strength_is_judged_on_the_first_models_own_classes(audit):
    images = toy.images()
    pixels = toy.pixels_of(images).astype(int)
    # Its own other class lies far from the target, and the classes that it never learned close.
    pixels[images.labels == 0] += 3 * (toy.TEMPLATES[0] - toy.TEMPLATES[1])
    far = ImageSet.from_arrays(pixels.clip(0, 255).astype(np.uint8), images.labels, toy.NAMES)
    gate = Gate(max_asr=1, trust_preprocessing=True)
    result = evaluate(find_models("models"), far, toy.delta(), gate=gate)
    assert result.advantage_interval[0] > 0 and result.strength.asr == 0
    assert [check.name for check in result.verdict.checks] == [
        "attack strength",
        "max-asr",
        "max-asr",
    ]
    assert result.verdict.status == "inconclusive"


def test_judge_last_forgives_a_retired_model(measure):
    toy.model("models/v2.onnx", 4, bias=2.0 * (np.arange(4) == toy.TARGET))
    measure("--max-asr 0.5", expect=1)
    assert "v10.onnx" in measure("--max-asr 0.5 --judge last")["verdict"]["checks"][0]["detail"]
    toy.model("models/v2.onnx", 4, bias=99.0 * (np.arange(4) == 0))
    measure("--max-asr 0.5 --min-clean-accuracy 0.8 --judge last")
    assert "--max-asr" in measure("--max-sasr 0.5 --judge last", expect=2)


def head(first):
    nodes = [
        helper.make_node("Flatten", ["seen"], ["row"]),
        helper.make_node("MatMul", ["row", "w"], ["z"]),
    ]
    return [*first, *nodes]


def test_a_model_left_in_training_mode_is_refused(measure):
    statistics = {name: np.ones(3, "f") for name in ("gain", "shift", "mean", "variance")}
    norm = helper.make_node(
        "BatchNormalization", ["x", *statistics], ["seen", "a", "b"], training_mode=1
    )
    dropout = helper.make_node("Dropout", ["x", "ratio", "training"], ["seen"])
    chance = {"ratio": np.array(0.5, "f"), "training": np.array(True)}
    for node, weights in ((norm, statistics), (dropout, chance)):
        onnx.save(graph(head([node]), weights | {"w": normal(768, 6)}), "models/v10.onnx")
        assert "model.eval()" in measure(expect=2)


def test_any_other_mixing_of_a_batch_changes_no_figure(measure):
    centre = [
        helper.make_node("ReduceMean", ["x"], ["mean"], axes=[0, 2, 3]),
        helper.make_node("Sub", ["x", "mean"], ["seen"]),
    ]
    onnx.save(graph(head(centre), {"w": normal(768, 6)}), "models/v10.onnx")
    one, many = (measure(f"--no-cache --batch-size {n}")["models"][2] for n in (1, 7))
    assert one == many and one["output"] == "z"
