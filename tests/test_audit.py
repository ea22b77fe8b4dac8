import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.stats import binomtest

import saecli
from saecli import load_perturbation, load_result
from saecli.demo.demo import PACKAGED_CLIP
from saecli.workflows.audit.attackers import Attackers
from saecli.workflows.audit.clock import Clock
from tests.support import toy

AUDIT = "audit models --dataset images --pood pood --clip none --steps 100"


pytestmark = pytest.mark.usefixtures("audit")


@pytest.mark.slow
def test_the_worst_target_decides_and_every_report_agrees(cli):
    # The updates shrug off any pull towards palm_tree, and none towards bicycle.
    for name, classes in (("v2", 4), ("v10", 6)):
        toy.model(f"models/{name}.onnx", classes, bias=-9.0 * (np.arange(classes) == 0))
    reports = "--json a.json --junit a.xml --markdown a.md"
    out = cli(f"{AUDIT} --max-asr 0.5 --eps 24,32 --trust-target {reports}", expect=1).out
    found = json.loads(Path("a.json").read_text())
    cases = [(result["target"], result["verdict"]["status"]) for result in found["results"]]
    assert cases == [("bicycle", "failed")] * 2 + [("palm_tree", "passed")] * 2
    assert (
        found["status"] == "failed" and ElementTree.parse("a.xml").getroot().get("failures") == "4"
    )
    page = Path("sae-audit/report.html").read_text()
    for text in (out, page, Path("a.md").read_text()):
        assert "Failed: 4 of 8 claims fail" in text
    assert "forgotten the target" in page
    assert "<dd>--trust-target</dd>" in page and "saecli harden models " in out
    opening = "only v1.onnx could make v2.onnx answer “bicycle” for"
    for text in (out, page, Path("a.md").read_text()):
        assert opening in text and "That is above the limit of 50%" in text

    images = toy.images()
    everything = [*map(load_result, Path("sae-audit/results").iterdir())]
    for shown in found["results"]:
        tried = [r for r in everything if (r.target, r.eps) == (shown["target"], shown["eps"])]
        has_failed = shown["verdict"]["status"] == "failed"
        assert len(shown["support"]["attacks"].keys() - {"borrowed"}) <= 1 or not has_failed
        assert len(shown["support"]["attacks"].keys() - {"borrowed"}) == 7 or has_failed
        assert shown["lower_bound"] == has_failed
        assert shown["sasr"] >= max((result.sasr for result in tried), default=0)
    for result in everything:
        target = toy.NAMES.index(result.target)
        attacked = load_perturbation(result.perturbation).apply(toy.pixels_of(images))
        expected = np.mean(toy.nearest(attacked, 2)[images.labels != target] == target)
        assert result.models[0].asr == pytest.approx(expected)

    alone = cli(f"{AUDIT} --max-asr 0.5 --trust-target --target palm_tree")
    assert (
        "Passed only by --trust-target: all 2 claims hold" in alone.out
        and "so it is kept" in alone.err
    )


@pytest.mark.slow
def test_without_a_gate_it_only_measures_and_it_adapts_to_the_defense(cli):
    outcome = cli(f"{AUDIT} --target bicycle --defense median --steps 4")
    assert "No gate was asked for" in outcome.out and "wasn't adapted" not in outcome.err
    results = [*map(load_result, Path("sae-audit/results").iterdir())]
    assert {(r.attack["settings"]["defense"], r.models[0].defense) for r in results} == {
        ("median",) * 2
    }
    assert {r.attack["method"] for r in results} == {"sae-plus", "soft-uap", "uap"}


@pytest.mark.slow
def test_a_pass_on_accuracy_alone_says_so(cli):
    assert "Passed: all 3 claims hold" in cli(f"{AUDIT} --min-clean-accuracy 0.5 --steps 2").out


@pytest.mark.slow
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


def report(cli, flags, expect=0, command=AUDIT):
    cli(f"{command} {flags} --json a.json", expect=expect)
    return json.loads(Path("a.json").read_text())


@pytest.mark.slow
def test_a_robust_model_passes_with_no_override(cli):
    """At ε 1 no δ can fool these models, so the evidence is that an unbounded one does."""
    found = report(
        cli, "--target palm_tree,bicycle --eps 1 --max-asr 0.3 --max-direct-asr 0.3 --judge last"
    )
    for result in (*found["results"], *found["direct"]):
        assert result["support"]["unbounded_asr"] > 0.9 and result["verdict"]["status"] == "passed"
    assert len(found["direct"]) == 2


@pytest.mark.slow
def test_the_direct_attack_is_made_against_the_last_model_and_gates_alone(cli):
    found = report(cli, "--eps 12 --target bicycle --max-direct-asr 0.3 --junit a.xml", expect=1)
    assert "5 of the newest release" in Path("sae-audit/report.html").read_text()
    (inherited,), (direct,), images = found["results"], found["direct"], toy.images()
    own = load_perturbation(direct["perturbation"]).facts
    assert inherited["verdict"] is None and own.attacker == "direct"
    assert own.surrogate_sha256 == inherited["models"][-1]["sha256"]
    attacked = load_perturbation(direct["perturbation"]).apply(toy.pixels_of(images))
    hits = toy.nearest(attacked, 6)[images.labels != 1] == 1
    assert inherited["models"][-1]["asr"] <= direct["sasr"] == pytest.approx(hits.mean())
    assert (
        ElementTree.parse("a.xml")
        .find(".//testcase/failure")
        .text.startswith("ASR for bicycle on v10")
    )


@pytest.mark.slow
def test_an_informed_attacker_never_gets_a_scored_image(cli):
    flags = "--target bicycle --informed images --steps 2"
    assert "also a test image" in cli(f"{AUDIT} {flags}", expect=2).err
    cli(f"{AUDIT} {flags} --limit 90")
    made = [load_perturbation(path).facts for path in Path("sae-audit/perturbations").iterdir()]
    assert {(own.attacker, own.pood.images) for own in made} == {
        ("inherited", 48),
        ("informed", 30),
    }


@pytest.mark.slow
def test_an_encoder_only_adds_attacks(cli):
    def made(clip, out):
        cli(f"{AUDIT} --steps 4 --target bicycle --trust-clip --clip {clip} --out {out}")
        return {load_perturbation(path).sha256 for path in Path(out, "perturbations").iterdir()}

    assert made("none", "without") < made(f"local-dir:{PACKAGED_CLIP}", "with")


def test_wrong_labels_cost_no_attack(cli):
    toy.write_labels("models/labels.txt", [*toy.NAMES[1::-1], *toy.NAMES[:1:-1]])
    found = report(cli, "--max-asr 0.5 --markdown a.md --junit a.xml", expect=3)
    assert "above chance" in found["blockers"][0]["detail"]
    assert ElementTree.parse("a.xml").getroot().get("errors") != "0"
    assert "Nothing was attacked" in Path("sae-audit/report.html").read_text()
    assert "above chance" in cli(AUDIT, expect=2).err
    assert not Path("sae-audit/perturbations").exists()


def test_two_swapped_labels_cost_no_attack(cli):
    toy.model("models/v10.onnx", order=[0, 4, 2, 3, 1, 5])
    found = report(cli, "--max-asr 0.5", expect=3)
    assert "bicycle means another class in v10.onnx" in found["blockers"][0]["detail"]
    assert not Path("sae-audit/perturbations").exists()


@pytest.mark.slow
def test_the_direct_gate_needs_to_know_the_newest_model(cli):
    toy.model("models/candidate.onnx")
    for name in ("v1", "v2"):
        Path(f"models/{name}.onnx").unlink()
    flags = "--target bicycle --max-direct-asr 1"
    assert "alphabet makes v10.onnx newer" in report(cli, flags, expect=3)["blockers"][0]["detail"]
    report(cli, f"{flags} --trust-order --allow-weak-attack")


@pytest.mark.slow
def test_each_releases_figure_is_the_highest_of_all_the_attacks(cli, monkeypatch):
    """One δ does a little to every model, and the other much to the last alone."""
    texture = np.sign(toy.TEMPLATES[5] - toy.TEMPLATES[1]).transpose(2, 0, 1) * np.float32(32 / 255)
    made = {True: toy.delta(8), False: saecli.Perturbation(texture.astype("f"), "bicycle", 32)}
    for is_first, delta in made.items():
        delta.save(f"{is_first}.safetensors")

    def make(attackers, case, *more, **named):
        yield from ()
        return load_perturbation(f"{case.member.name == 'SAE+'}.safetensors")

    monkeypatch.setattr(Attackers, "make", make)
    toy.model("models/v10.onnx", order=[0, 5, 2, 3, 4, 1])
    out = cli(f"{AUDIT} --target bicycle --json a.json").out
    (result,) = json.loads(Path("a.json").read_text())["results"]
    assert result["models"][-1]["asr"] < 0.5 and result["support"]["highest_asr"][-1] == 1
    assert "could make v10.onnx answer “bicycle” for 100.0%" in out


@pytest.mark.slow
def test_fail_fast_stops_at_the_first_failure(cli):
    found = report(cli, "--max-asr 0.3 --fail-fast", expect=1)
    assert len(found["covered"]) == len(found["uncovered"]) == 1 and not found["direct"]


def test_fail_fast_without_a_limit_is_refused_in_python_too(cli):
    assert "no effect without a limit" in cli(f"{AUDIT} --fail-fast", expect=2).err
    given = saecli.find_models("models"), toy.images(), toy.pood()
    attack = saecli.AttackSettings(target="bicycle", clip="none", steps=2)
    with pytest.raises(ValueError, match="no effect without a limit"):
        saecli.audit(*given, attack, saecli.AuditSettings(fail_fast=True))


@pytest.mark.slow
def test_the_classes_advance_together_under_one_progress_bar(monkeypatch):
    order, make, events = [], Attackers.make, []

    def noting(attackers, case, *more, **named):
        order.append(case.threat.goal.name)
        return make(attackers, case, *more, **named)

    monkeypatch.setattr(Attackers, "make", noting)
    attack = saecli.AttackSettings(clip="none", eps=1, steps=4)
    given = saecli.find_models("models/v2.onnx"), toy.images(), toy.pood(), attack
    saecli.audit(*given, gate=saecli.Gate(max_direct_asr=0.9), listener=events.append)
    all_have_begun = max(map(order.index, toy.NAMES[:4]))
    assert set(order[all_have_begun:]) == set(toy.NAMES[:4])
    bars = [event for event in events if isinstance(event, saecli.Progress)]
    whole = [event for event in bars if event.job == "Auditing"]
    assert "Attacking" not in {event.job for event in bars}
    assert whole[-1].done > 0.9 * whole[-1].total and whole[0].detail == "0 of 4 claims settled"


@pytest.mark.slow
def test_a_time_limit_passes_only_what_it_covered(cli, monkeypatch):
    def left(clock):
        return (
            -1 if any("the inherited attack at" in message.text for message in clock.said) else 1e6
        )

    with monkeypatch.context() as patch:
        patch.setattr(Clock, "left", property(left))
        patch.setattr("saecli.workflows.audit.waves.MOST_READY", 1)  # or both end in one wave
        found = report(cli, "--max-asr 1 --time-limit 1h", expect=3)
    assert (found["covered"], found["uncovered"]) == (["bicycle"], ["palm_tree"])
    verdicts = {result["target"]: result["verdict"]["status"] for result in found["results"]}
    assert verdicts["bicycle"] == "passed" != verdicts.get("palm_tree")
    assert report(cli, "--max-asr 1 --time-limit 1h")["uncovered"] == []


@pytest.mark.slow
def test_repeating_a_tiny_time_limit_gets_further_each_time():
    attack = saecli.AttackSettings(target="bicycle", clip="none", steps=2)
    given = saecli.find_models("models/v1.onnx", labels=toy.NAMES), toy.images(), toy.pood(), attack
    settings = saecli.AuditSettings(time_limit=1e-6)
    assert any(saecli.audit(*given, settings).covered for _ in range(20))


@pytest.mark.parametrize("method", ["univintruder"])
@pytest.mark.slow
def test_a_named_method_joins_the_ensemble(method):
    encoder = {"clip": f"local-dir:{PACKAGED_CLIP}", "trust_clip": True}
    attack = saecli.AttackSettings(target="bicycle", method=method, steps=2, **encoder)
    (result,) = saecli.audit(saecli.find_models("models"), toy.images(), toy.pood(), attack).results
    assert {"SAE+", f"{attack.traits.title} with the encoder"} < set(result.support.attacks)


@pytest.mark.slow
def test_the_encoder_goes_on_from_the_best_plain_delta(monkeypatch):
    starts, prepare = [], Attackers.prepare

    def note(attackers, case, start=None):
        if start and case.member.settings.uses_clip and not case.threat.is_direct:
            starts.append(start)
        return prepare(attackers, case, start)

    monkeypatch.setattr(Attackers, "prepare", note)
    encoder = {"clip": f"local-dir:{PACKAGED_CLIP}", "trust_clip": True}
    attack = saecli.AttackSettings(target="bicycle", eps=6, steps=20, **encoder)
    models, images = saecli.find_models("models"), toy.images()
    gate = saecli.Gate(max_asr=1, judge="last")
    (result,) = saecli.audit(models, images, toy.pood(), attack, gate=gate).results
    rates = result.support.attacks
    plain = [rates[name] for name in rates.keys() - {"SAE+ with the encoder", "borrowed"}]
    others = toy.pixels_of(images)[images.labels != toy.TARGET]
    rate = (toy.nearest(starts[0].apply(others), 6) == toy.TARGET).mean()
    assert min(plain) < rate == pytest.approx(max(plain), abs=0.011)


@pytest.mark.slow
def test_weeks_of_work_need_to_be_asked_for(cli, monkeypatch):
    monkeypatch.setattr("saecli.workflows.audit.agenda.MANY_TARGETS", 2)
    monkeypatch.setattr("saecli.attacks.run.AttackRun.estimate_seconds", lambda *given: 10**6)
    assert re.search(r"days.*--time-limit.*--target all", cli(AUDIT, expect=2).err)
    cli(f"{AUDIT} --target all --steps 1")


@pytest.mark.slow
def test_a_settled_verdict_needs_fewer_images_and_gets_a_wider_interval():
    def run(limit):
        attack = saecli.AttackSettings(target="bicycle", clip="none", eps=8, steps=100)
        given = saecli.find_models("models"), toy.images(100), toy.pood(), attack
        return saecli.audit(*given, gate=saecli.Gate(max_asr=limit, judge="last")).results[0]

    early = run(0.01)
    last, hits = early.models[-1], round(early.models[-1].asr * early.images)
    expected = binomtest(hits, early.images).proportion_ci(0.998)
    assert early.images <= 256 and last.asr_interval == pytest.approx(expected)
    assert run(last.asr).images == 500


@pytest.mark.slow
def test_appended_labels_redo_no_attack(cli):
    cli(f"{AUDIT} --target bicycle --steps 4")
    before = {path: path.stat().st_mtime_ns for path in Path("sae-audit").glob("**/*.safetensors")}
    toy.write_labels("models/labels.txt", [*toy.NAMES, "otter"])
    cli(f"{AUDIT} --target bicycle --steps 4")
    assert before == {
        path: path.stat().st_mtime_ns for path in Path("sae-audit").glob("**/*.safetensors")
    }


@pytest.mark.slow
def test_defenses_are_compared_in_one_table(cli):
    found = report(
        cli, "--steps 6 --target bicycle --eps 12 --defense None,median --markdown a.md"
    )["defenses"]
    alone = report(cli, "--steps 6 --target bicycle --eps 12 --defense median --out alone")
    assert found["median"]["results"][0]["models"] == alone["results"][0]["models"]
    for name, own in found.items():
        (result,), direct = own["results"], own["direct"][0]["sasr"]
        inherited = max(result["support"]["highest_asr"][1:])
        figures = result["models"][-1]["clean_accuracy"], inherited, direct
        assert " | ".join([name, *(f"{rate:.1%}" for rate in figures)]) in Path("a.md").read_text()


@pytest.mark.slow
def test_a_defense_that_ruins_the_model_is_one_row_of_the_comparison(cli, monkeypatch):
    monkeypatch.setattr("saecli.models.defenses.SMOOTHING_SIGMA", 100)
    flags = "--steps 4 --target bicycle --defense none,smoothing --smoothing-draws 1"
    found = report(cli, flags)["defenses"]
    assert found["smoothing"]["results"][0]["models"][-1]["clean_accuracy"] < 0.3
    outcome = cli(f"{AUDIT} {flags} --max-asr 1", expect=3)
    assert "The defense (smoothing) ruins it: without, it is 100.0%" in outcome.out
