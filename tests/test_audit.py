import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from saecli import load_perturbation, load_result
from tests.support import toy

AUDIT = "audit models --dataset images --pood pood --clip none --steps 30"

pytestmark = pytest.mark.usefixtures("audit")


def test_the_worst_target_decides_and_every_report_agrees(cli):
    # The updates shrug off any pull towards palm_tree, and none towards bicycle.
    for name, classes in (("v2", 4), ("v10", 6)):
        toy.model(f"models/{name}.onnx", classes, bias=-9.0 * (np.arange(classes) == 0))
    reports = "--json a.json --junit a.xml --markdown a.md"
    out = cli(f"{AUDIT} --max-asr 0.5 --eps 24,32 {reports}", expect=1).out
    found = json.loads(Path("a.json").read_text())
    cases = [(result["target"], result["verdict"]["status"]) for result in found["results"]]
    assert cases == [("bicycle", "failed")] * 2 + [("palm_tree", "passed")] * 2
    assert (
        found["status"] == "failed" and ElementTree.parse("a.xml").getroot().get("failures") == "2"
    )
    page = Path("sae-audit/report.html").read_text()
    for text in (out, page, Path("a.md").read_text()):
        assert "Failed for 1 of 2 targets" in text
    assert "Against the budget" in page and "forgotten the target" in page

    images = toy.images()
    everything = [*map(load_result, Path("sae-audit/results").iterdir())]
    assert len(everything) == 8
    for shown in found["results"]:
        pair = [r for r in everything if (r.target, r.eps) == (shown["target"], shown["eps"])]
        assert {r.attack["settings"]["augment"] for r in pair} == {True, False}
        assert shown["sasr"] == max(r.sasr for r in pair)
    for result in everything:
        target = toy.NAMES.index(result.target)
        attacked = load_perturbation(result.perturbation).apply(toy.pixels_of(images))
        expected = np.mean(toy.nearest(attacked, 2)[images.labels != target] == target)
        assert result.models[0].asr == pytest.approx(expected) and expected > 0.9

    alone = cli(f"{AUDIT} --max-asr 0.5 --target palm_tree")
    assert (
        "Passed for 1 of 1 target (1 more not attacked)" in alone.out
        and "so it is kept" in alone.err
    )


def test_without_a_gate_it_only_measures_and_it_adapts_to_the_defense(cli):
    outcome = cli(f"{AUDIT} --target bicycle --defense median")
    assert "No gate was asked for" in outcome.out and "wasn't adapted" not in outcome.err
    result, _ = map(load_result, Path("sae-audit/results").iterdir())
    assert result.attack["settings"]["defense"] == result.models[0].defense == "median"
    assert result.attack["method"] == "sae-plus"


def test_a_pass_on_accuracy_alone_says_so(cli):
    assert "Passed on clean accuracy alone" in cli(f"{AUDIT} --min-clean-accuracy 0.5").out


def test_an_attack_too_weak_to_judge_by_is_no_pass(cli):
    assert "Inconclusive" in cli(f"{AUDIT} --steps 1 --eps 1 --max-asr 0.99", expect=3).out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--target bicycle,rood", "Did you mean road"),
        ("--pood images", "own data"),
        ("--dataset pood --pood images", "no image of the model's classes"),
        ("--eps 8,0.5", "below one level"),
        ("--html models/v1.onnx", "overwritten"),
    ],
)
def test_mistakes_are_named_before_any_attack(cli, flags, cause):
    assert cause in cli(f"{AUDIT} {flags}", expect=2).err
    assert not Path("sae-audit").exists()


def test_reports_name_the_class_that_took_the_attack_over(cli, measure):
    toy.delta(20).save("d.safetensors")
    toy.model("models/v10.onnx", order=[0, 1, 2, 3, 4, 1], bias=np.arange(6) == 5)
    last = measure("--markdown r.md", delta="d.safetensors")["models"][-1]
    share = last["other_answers"]["apple"]
    assert share > 0.5 > last["asr"]
    assert (
        f"v10.onnx on, apple takes the attack over: it gets {share:.0%}" in Path("r.md").read_text()
    )
