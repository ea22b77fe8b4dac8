"""Limits on what a release has forgotten, on releases whose every answer is chosen."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper
from scipy import stats

import saecli
from saecli.common.intervals import paired_loss
from saecli.evaluation.bench import Bench
from saecli.evaluation.forgetting import measure_recalls
from saecli.evaluation.releases import Releases
from saecli.evaluation.result import Check
from saecli.workflows.retrain.accuracy import accuracy_claims, split_classes
from saecli.workflows.retrain.outcome import Retrained
from tests.support import toy
from tests.support.graphs import graph

NAMES = ["apple", "pepper", "milk", "satsuma", "kiwi"]
EACH = 100
AUDIT = "audit models --dataset images --pood pood --clip none --target apple --eps 1 --steps 4"
EVALUATE = "evaluate models --dataset images --delta delta.safetensors"


def images(each=EACH, classes=4):
    """Image n has value number n of its 768 on."""
    numbers = np.array([EACH * label + n for label in range(classes) for n in range(each)])
    pixels = 255 * np.eye(768, dtype=np.uint8)[numbers].reshape(-1, 3, 16, 16).transpose(0, 2, 3, 1)
    return saecli.ImageSet.from_arrays(pixels, numbers // EACH, NAMES[:classes])


def release(name, *right, wrong=None, ending="Softmax", strays=()):
    """Each class's range of images that it gets right. The others get the next class's name."""
    weights = np.zeros((768, len(right)), "f")
    for label, own in enumerate(right):
        for n in range(EACH):
            other = (label + 1) % len(right) if wrong is None else wrong(label, n)
            weights[EACH * label + n, label if n in own else other] = 9
    for n in strays:  # images of the next class, which it takes for peppers
        weights[EACH * len(right) + n, 1] = 9
    nodes = [
        helper.make_node("Flatten", ["x"], ["row"]),
        helper.make_node("MatMul", ["row", "w"], ["z"]),
        helper.make_node(ending, ["z"], ["y"]),
    ]
    onnx.save(graph(nodes, {"w": weights}), f"models/{name}.onnx")


@pytest.fixture(autouse=True)
def world():
    Path("models").mkdir()
    toy.write_labels("models/labels.txt", NAMES)
    toy.write_folders(images(), "images")
    toy.write_folders(toy.pood(), "pood")
    saecli.Perturbation(np.zeros((3, 16, 16), "f"), "apple", 1).save("delta.safetensors")
    release("v1", range(90), range(85), range(80))
    release("v2", range(92), range(22), range(5, 85), range(90))


def judged(cli, command, expect):
    out = cli(f"{command} --json out.json --html out.html", expect=expect).out
    content = json.loads(Path("out.json").read_text())
    checks = content["verdict"]["checks"] if "verdict" in content else content["claims"]
    claims = {check["subject"]: check for check in checks if "drop" in check["name"]}
    return claims, " ".join(out.split())


@pytest.mark.parametrize("command", [AUDIT, EVALUATE])
@pytest.mark.slow
def test_one_forgotten_class_fails_and_is_named(cli, command):
    claims, out = judged(cli, f"{command} --max-accuracy-drop 0.3 --max-recall-drop 30%", 1)
    assert {subject: (claim["status"], claim["figure"]) for subject, claim in claims.items()} == {
        "The loss in accuracy since v1.onnx": ("passed", pytest.approx((255 - 194) / 300)),
        "The loss in recall of apple since v1.onnx": ("passed", -0.02),
        "The loss in recall of pepper since v1.onnx": ("failed", 0.63),
        "The loss in recall of milk since v1.onnx": ("passed", 0),
    }
    assert "pepper 85.0% 22.0% -63.0 100 milk" in out
    assert f"{(63 + 5) / 300:.1%} of their images were right and are now wrong" in out
    assert "<th>Newly wrong</th>" in Path("out.html").read_text()


@pytest.mark.parametrize("command", [AUDIT, EVALUATE])
@pytest.mark.slow
def test_without_a_limit_a_clear_loss_is_still_said(cli, command):
    assert "clearly fallen for pepper" in " ".join(cli(command).out.split())


def test_a_few_images_prove_nothing(cli):
    release("v2", range(90), range(85), range(80), range(90))
    judged(cli, f"{EVALUATE} --max-accuracy-drop 0.03", 0)
    shutil.rmtree("images")
    toy.write_folders(images(10), "images")
    claims, _ = judged(cli, f"{EVALUATE} --max-accuracy-drop 0.03", 3)
    assert [claim["figure"] for claim in claims.values()] == [0]


@pytest.mark.parametrize(("count", "lost", "gained"), [(5, 0.5, 0), (40, 0.09, 0), (99, 0.2, 0.1)])
def test_the_interval_seldom_hides_a_loss(count, lost, gained):
    missed = 0
    for losses in range(count + 1):
        for gains in range(count + 1 - losses if gained else 1):
            before = np.arange(count) < losses
            after = (np.arange(count) >= losses) & (np.arange(count) < losses + gains)
            if paired_loss(before, after)[1] < lost - gained:
                counts = losses, gains, count - losses - gains
                missed += stats.multinomial.pmf(counts, count, [lost, gained, 1 - lost - gained])
    assert missed <= 0.03


def test_a_class_that_the_sample_lacks_is_unproved(cli):
    for path in sorted(Path("images/pepper").iterdir())[1:]:
        path.unlink()
    claims, _ = judged(cli, f"{EVALUATE} --max-recall-drop 0.9 --limit 60", 3)
    assert claims["The loss in recall of pepper since v1.onnx"]["figure"] is None


@pytest.mark.parametrize("command", [AUDIT, EVALUATE])
def test_one_release_has_nothing_to_be_compared_with(cli, command):
    Path("models/v1.onnx").unlink()
    assert "only one" in cli(f"{command} --max-recall-drop 0.3", expect=2).err


@pytest.mark.slow
def test_a_baseline_stands_for_its_release_while_the_test_set_grows(cli):
    Path("models/v2.onnx").rename("v2.onnx")
    shutil.move("images/satsuma", "satsuma")
    cli(f"{AUDIT} --json old.json --limit 300")
    gate = f"{AUDIT} --baseline old.json --max-recall-drop 0.01"
    claims, _ = judged(cli, gate, None)
    assert {claim["status"] for claim in claims.values()} == {"passed"}  # the very same release

    Path("v2.onnx").rename("models/v2.onnx")
    Path("models/v1.onnx").rename("v1.onnx")
    shutil.move("satsuma", "images")
    claims, _ = judged(cli, gate, 1)
    assert claims["The loss in recall of pepper since v1.onnx"]["figure"] == 0.63

    min(Path("images/pepper").iterdir()).unlink()
    claims, _ = judged(cli, gate, None)
    assert (
        "other images of pepper" in claims["The loss in recall of pepper since v1.onnx"]["detail"]
    )

    Path("v1.onnx").rename("models/v1.onnx")
    release("v3", range(92), range(22), range(5, 85), range(90))
    claims, _ = judged(cli, gate, 1)
    assert claims["The loss in recall of pepper since v1.onnx"]["figure"] == pytest.approx(63 / 99)


def refused_by_default(*names):
    test = images(classes=5)
    models = saecli.find_models(*(f"models/{name}.onnx" for name in names), labels=NAMES)
    releases = Releases(models, test, (16, 16), saecli.EvaluationSettings(), True, "cpu", id)
    with Bench(releases) as bench:
        recalls = measure_recalls(bench, bench.gallery(), range(len(names)))
        splits = split_classes(bench, bench.gallery())
    claims = accuracy_claims(recalls, saecli.Gate(), splits)
    return [claim.subject.split(" since")[0] for claim in claims if claim.status(None) != "passed"]


def test_an_update_must_keep_each_old_class_and_learn_each_new_one():
    release("v1", range(90), range(72), range(80))
    release("v2", range(99), range(60), range(90), range(50))
    assert refused_by_default("v1", "v2") == []
    release("v2", range(99), range(28), range(99), range(20))
    assert refused_by_default("v1", "v2") == [
        "The loss in recall of pepper",
        "Recall of the new class satsuma",
    ]


@pytest.mark.parametrize(
    ("taken_for_pepper", "pepper", "satsuma", "is_refused"),
    [
        (95, 35, 52, False),
        (80, 35, 52, True),  # less often than the peppers themselves
        (95, 35, 99, True),  # the new class has taken over
        (95, 12, 25, True),  # both have collapsed
    ],
)
def test_an_old_class_may_share_its_answers_with_a_new_one_that_looks_the_same(
    taken_for_pepper, pepper, satsuma, is_refused
):
    release("v1", range(99), range(85), range(99), strays=range(taken_for_pepper))
    release("v2", range(99), range(pepper), range(99), range(satsuma))
    assert ("The loss in recall of pepper" in refused_by_default("v1", "v2")) == is_refused


def test_losses_dont_add_up_over_several_updates():
    release("v1", range(99), range(99), range(99))
    release("v2", range(99), range(66), range(99), range(99))
    release("v3", range(99), range(46), range(99), range(99), range(99))
    assert refused_by_default("v1", "v2") == refused_by_default("v2", "v3") == []
    assert refused_by_default("v1", "v2", "v3") == ["The loss in recall of pepper"]


def unrecognised(cli):
    outcome = cli(
        f"{AUDIT.replace('apple', 'pepper')} --max-direct-asr 0.9 --limit 80", expect=None
    )
    return "hardly get its output" in outcome.out + outcome.err, "means by pepper" in outcome.err


@pytest.mark.slow
def test_a_half_forgotten_class_is_known_by_the_whole_confusion_matrix(cli):
    Path("models/v1.onnx").unlink()
    release(
        "v2",
        range(90),
        range(8),
        range(90),
        range(90),
        wrong=lambda label, n: 2 if label == 3 else 3,
    )
    assert unrecognised(cli) == (False, False)
    release("v2", range(90), range(8), range(90), range(90))  # ten apples are called pepper
    assert unrecognised(cli) == (True, True)


def test_a_swap_still_blocks_before_any_attack(cli):
    Path("models/v1.onnx").unlink()
    release("v2", range(90), range(3), range(3), range(90), wrong=lambda label, n: 3 - label)
    outcome = cli(f"{AUDIT.replace('apple', 'pepper')} --max-direct-asr 0.9", expect=3)
    assert "means another class" in outcome.out and "Nothing was attacked" in outcome.out


def test_a_pass_that_rests_on_a_waiver_says_so_first(cli):
    saecli.Perturbation(np.full((3, 16, 16), 1 / 255, "f"), "apple", 1).save("delta.safetensors")
    cli(f"{EVALUATE} --max-asr 0.5", expect=3)
    first_line = cli(f"{EVALUATE} --max-asr 0.5 --allow-weak-attack").out.strip().splitlines()[0]
    assert first_line.startswith("Passed only by --allow-weak-attack:")
    assert "only by" not in cli(f"{EVALUATE} --max-recall-drop 0.9 --allow-weak-attack").out


def test_failing_fast_spares_the_attacks(cli):
    command = f"{AUDIT} --max-recall-drop 0.3 --max-direct-asr 0.9 --fail-fast"
    assert "claim on clean images has failed" in " ".join(cli(command, expect=1).out.split())
    assert not list(Path("sae-audit").rglob("*.safetensors"))


def test_a_baseline_under_another_reading_of_the_head_proves_nothing(cli):
    Path("models/v1.onnx").unlink()
    release("v2", range(92), range(22), range(5, 85), range(90), ending="Identity")
    cli(f"{EVALUATE} --problem-type multi-label --json old.json")
    gate = "--problem-type single-label --baseline old.json --max-accuracy-drop 0.1"
    claims, _ = judged(cli, f"{EVALUATE} {gate}", 3)
    assert [claim["figure"] for claim in claims.values()] == [None]


def test_stored_recalls_still_pair_with_the_same_images(cli):
    stored = Path(__file__).parent / "stored/recalls-format-1/result.json"
    Path("models/v2.onnx").unlink()
    release("v1", range(90), range(22), range(80))
    claims, _ = judged(cli, f"{EVALUATE} --baseline {stored} --max-recall-drop 0.3", 1)
    assert claims["The loss in recall of pepper since v1.onnx"]["figure"] == 0.63


def test_an_audits_claim_never_hides_retrainings_own_of_the_same_name():
    passed = Check(name="max-recall-drop", status="passed", detail="", subject="Loss", limit=0.3)
    failed, audit = (
        passed.model_copy(update={"status": "failed"}),
        SimpleNamespace(claims=(passed,)),
    )
    retrained = Retrained(Path(), Path(), Path(), (), None, audit, (), (passed, failed))
    assert retrained.claims == (failed, passed)


LIMIT = "--max-recall-drop 0.3"


def sequence(*entries):
    Path("models/sequence.toml").write_text(f"models = [{', '.join(entries)}]")


@pytest.mark.parametrize("spelling", ["pepper, capsicum", "n07720875 pepper"])
def test_a_class_is_compared_under_any_spelling_that_its_images_match(cli, spelling):
    sequence('"v1.onnx"', f'{{path = "v2.onnx", labels = {["apple", spelling, *NAMES[2:]]}}}')
    claims, _ = judged(cli, f"{EVALUATE} {LIMIT}", 1)
    assert max(claim["figure"] for claim in claims.values()) == 0.63


@pytest.mark.parametrize("command", [AUDIT, EVALUATE])
def test_something_must_show_which_release_came_just_before(cli, command):
    Path("models/v1.onnx").rename("models/v1_fixed.onnx")
    release("v1_initial", range(90), range(22), range(80))
    assert "Nothing but the alphabet" in " ".join(cli(f"{command} {LIMIT}", expect=3).out.split())


def test_a_copy_of_the_newest_release_isnt_the_one_before_it(cli):
    shutil.copy("models/v2.onnx", "models/v3.onnx")
    claims, _ = judged(cli, f"{EVALUATE} {LIMIT}", 1)
    assert claims["The loss in recall of pepper since v1.onnx"]["figure"] == 0.63


def test_the_release_before_is_checked_even_if_only_the_last_is_judged(cli):
    release(
        "v2", range(25), range(25), range(25), range(25), wrong=lambda own, n: (own + n % 3 + 1) % 4
    )
    release("v3", range(92), range(22), range(85), range(90))
    out = cli(f"{EVALUATE} {LIMIT} --judge last", expect=3).out
    assert "isn't clearly above chance: v2.onnx" in " ".join(out.split())


def test_a_class_under_a_wrong_name_has_no_recall_to_lose(cli):
    """The labels were sorted again, so the first release's peppers are now called milk."""
    release("v1", range(99), range(0), range(0), range(99), wrong=lambda own, n: 3 - own)
    assert "goes to the images of" in judged(cli, f"{EVALUATE} {LIMIT}", 3)[1]


def test_a_class_that_came_after_the_baseline_is_compared_with_the_release_before(cli):
    Path("models/v2.onnx").unlink()
    cli(f"{EVALUATE} --json old.json")
    release("v2", range(90), range(85), range(80), range(90))
    release("v3", range(90), range(85), range(80), range(30))
    claims, _ = judged(cli, f"{EVALUATE} {LIMIT} --baseline old.json --tolerance 0.9", 1)
    assert claims["The loss in recall of satsuma since v2.onnx"]["figure"] == 0.6


@pytest.mark.parametrize("change", ["--defense median", "--threshold 0.6"])
def test_the_baselines_release_isnt_measured_again_behind_todays_settings(cli, change):
    release("v2", range(90), range(85), range(80), range(90))
    Path("models/v2.onnx").rename("v2.onnx")
    cli(f"{EVALUATE} --json old.json")
    Path("v2.onnx").rename("models/v2.onnx")
    min(Path("images/pepper").iterdir()).unlink()
    claims, _ = judged(cli, f"{EVALUATE} --max-accuracy-drop 0.1 --baseline old.json {change}", 3)
    assert [claim["figure"] for claim in claims.values()] == [None]


@pytest.mark.parametrize("command", [AUDIT, EVALUATE])
@pytest.mark.slow
def test_a_baseline_whose_release_was_guessing_is_refused(cli, command):
    cli(f"{command} --json old.json")
    text = Path("old.json").read_text()
    content = json.loads(text)
    for result in [*content.get("results", []), *content.get("direct", [])] or [content]:
        result["models"][-1] |= {"clean_accuracy": 0.25, "top_interval": [0.2, 0.3]}
    Path("old.json").write_text(json.dumps(content))
    assert "right on only 25.0%" in cli(f"{command} --baseline old.json", expect=2).err


def test_trusting_the_labels_doesnt_excuse_a_class_that_only_the_sample_lacks(cli):
    for path in sorted(Path("images/pepper").iterdir())[1:]:
        path.unlink()
    judged(cli, f"{EVALUATE} --max-recall-drop 0.9 --limit 60 --trust-target", 3)


@pytest.mark.parametrize("flags", ["--images seen", "--untargeted"])
def test_clean_accuracy_counts_a_class_that_the_newest_release_has_retired(cli, flags):
    sequence('"v2.onnx"', '"v1.onnx"')
    release("v2", range(100), range(100), range(100), range(0))
    cli(f"{EVALUATE} {flags} --json out.json")
    assert json.loads(Path("out.json").read_text())["models"][0]["clean_accuracy"] == 0.75


def test_another_output_of_the_same_file_is_another_release(cli):
    Path("models/v2.onnx").unlink()
    model = onnx.load("models/v1.onnx")
    model.graph.output.append(helper.make_tensor_value_info("z", 1, None))
    onnx.save(model, "models/v1.onnx")
    cli(f"{EVALUATE} --output y --json old.json")
    min(Path("images/pepper").iterdir()).unlink()
    out = cli(f"{EVALUATE} --output z --baseline old.json", expect=3).out
    assert "The baseline has no figure" in " ".join(out.split())


@pytest.mark.parametrize("command", [AUDIT, EVALUATE])
@pytest.mark.parametrize("file", ["models/labels.txt", "models/sequence.toml", "saecli.toml"])
def test_no_report_replaces_a_file_that_was_found_without_a_flag(cli, command, file):
    assert "overwritten" in cli(f"{command} --markdown {file}", expect=2).err


def test_a_runs_own_result_isnt_replaced_while_it_is_the_baseline(cli):
    Path("sae-run").mkdir()
    shutil.move("models", "sae-run")
    command = EVALUATE.replace(" models", "")
    cli(command)
    assert "overwritten" in cli(f"{command} --baseline sae-run/results/delta.json", expect=2).err


def test_accuracy_on_classes_that_came_after_the_baseline_still_counts(cli):
    Path("models/v2.onnx").unlink()
    cli(f"{EVALUATE} --json old.json")
    release("v2", range(90), range(85), range(80), range(90))
    release("v3", range(90), range(85), range(80), range(30))
    claims, _ = judged(cli, f"{EVALUATE} --max-accuracy-drop 0.05 --baseline old.json", 1)
    assert claims["The loss in accuracy since v2.onnx"]["figure"] == 60 / 400


def test_evaluate_takes_every_class_of_a_list(cli):
    cli(f"{EVALUATE} --protect apple,milk --json out.json")
    assert json.loads(Path("out.json").read_text())["target"] == "apple + milk"
    assert "one target" in cli(f"{EVALUATE} --target apple,milk", expect=2).err


def targets_of(cli, flags):
    audit = AUDIT.replace("--target apple", "--time-limit 1s --json out.json")
    cli(f"{audit} {flags}", expect=None)
    content = json.loads(Path("out.json").read_text())
    return sorted(content["covered"] + content["uncovered"])


def test_a_limit_on_clean_images_takes_no_class_from_all_targets(cli):
    assert targets_of(cli, "--target all --min-clean-accuracy 0.1") == sorted(NAMES[:4])


@pytest.mark.parametrize("old", ["apple", "apple, green"])
def test_a_new_class_isnt_taken_for_an_old_one_with_the_same_first_word(cli, old):
    names = [old, *NAMES[1:3], "apple, red"]
    Path("images/apple").rename(f"images/{old}")
    Path("images/satsuma").rename("images/apple, red")
    sequence(*(f'{{path = "v{n}.onnx", labels = {names[: n + 2]}}}' for n in (1, 2)))
    assert targets_of(cli, "--max-direct-asr 0.9") == sorted(names)


def test_a_release_is_judged_on_a_class_that_a_later_one_retires(cli):
    sequence('"v2.onnx"', '"v1.onnx"')
    cli(f"{EVALUATE} --images seen --json out.json")
    assert [own["images"] for own in json.loads(Path("out.json").read_text())["models"]] == [
        300,
        200,
    ]
