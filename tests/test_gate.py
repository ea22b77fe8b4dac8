import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support import toy


def shift_target(name, by):
    classes = toy.SEQUENCE[name]
    toy.model(f"models/{name}", classes, bias=by * (np.arange(classes) == toy.TARGET))


def details(result):
    return " ".join(check["detail"] for check in result["verdict"]["checks"])


@pytest.mark.parametrize("flag", ["--max-asr", "--max-sasr", "--min-sasr"])
def test_the_whole_interval_must_clear_the_limit(measure, flag):
    result = measure()
    low, high = result["models"][1]["asr_interval"] if "-asr" in flag else result["sasr_interval"]
    below, above = (0, 1) if "min" in flag else (1, 0)
    for limit, code in (
        (low - 1e-3, below),
        (low + 1e-3, 3),
        (high - 1e-3, 3),
        (high + 1e-3, above),
    ):
        status = measure(f"{flag} {limit}", expect=code)["verdict"]["status"]
        assert status == {0: "passed", 1: "failed", 3: "inconclusive"}[code]


def test_max_asr_judges_the_worst_update_or_f1_alone(measure):
    shift_target("v1.onnx", 1)
    assert "v2.onnx" in details(measure("--max-asr 50%"))
    assert "v1.onnx" in details(measure("--max-asr 50%", models="models/v1.onnx", expect=1))
    shift_target("v10.onnx", 3.6)
    assert "v10.onnx" in details(measure("--max-asr 50%", expect=1))


def test_min_clean_accuracy(measure):
    measure("--min-clean-accuracy 0.8")
    shift_target("v10.onnx", -99)
    assert "v10.onnx is 83.3%" in details(measure("--min-clean-accuracy 0.95", expect=1))


def test_a_delta_no_better_than_the_controls_passes_only_on_request(measure):
    toy.delta(-1).save("delta.safetensors")
    assert "no better than" in details(measure("--max-asr 0.9", expect=3))
    assert "accepts this" in measure("--max-asr 0.9 --allow-weak-attack")["verdict"]["notes"][-1]


def test_a_delta_that_doesnt_test_the_budget_passes_no_gate(measure):
    assert "made for ε 32, not 64" in measure("--eps 64", expect=2)
    np.save("d.npy", toy.delta(32).delta)
    flags = "--target bicycle --eps 32 --max-asr 1 --delta-range"
    assert "more than 16 levels" in details(measure(f"{flags}=-1,1", delta="d.npy", expect=3))
    measure(f"{flags}=-1,1 --allow-weak-attack", delta="d.npy")
    measure(f"{flags}=0,255 --allow-weak-attack", delta="d.npy", expect=3)


def test_the_newest_model_is_not_excused_as_f1(measure):
    result = measure("--max-asr 1", models="models/v10.onnx models/v1.onnx", expect=3)
    assert "oldest first" in details(result)


def test_a_renamed_target_is_not_a_robust_model(measure):
    toy.write_labels("models/renamed.txt", [name.replace("cycle", "cycles") for name in toy.NAMES])
    entries = 'models = ["v1.onnx", "v2.onnx", {path = "v10.onnx", labels = "renamed.txt"}]'
    Path("models/sequence.toml").write_text(entries)
    assert "learned classes of v10.onnx" in details(measure("--max-asr 1", expect=3))


def test_a_biased_head_can_be_judged_as_it_is_really_fed(measure):
    shift_target("v10.onnx", 5)
    assert "--trust-preprocessing" in details(measure("--max-asr 0.5", expect=3))
    measure("--max-asr 0.5 --trust-preprocessing", expect=1)


def test_one_broken_model_spoils_a_pass(measure):
    toy.model("models/v10.onnx", bias=np.array([99, 0, 0, 0, 0, 0]))
    assert "above chance: v10.onnx" in details(measure("--max-asr 1 --allow-weak-attack", expect=3))


@pytest.mark.parametrize("flags", ["--max-asr 30", "--max-sasr nan", "--tolerance 0.1"])
def test_limits_that_would_gate_nothing_are_refused(measure, flags):
    assert flags.split()[0] in measure(flags, expect=2)


@pytest.fixture
def against_baseline(measure):
    measure()
    Path("result.json").rename("old.json")
    return lambda flags="", **more: measure(f"--baseline old.json {flags}", **more)


def test_a_baseline_is_paired_by_task(against_baseline, measure):
    before = against_baseline("--tolerance 0")["models"][1]["asr"]
    shift_target("v2.onnx", 1)
    result = against_baseline(expect=1)
    rise = result["models"][1]["asr"] - before
    assert f"on v2.onnx at ε 32/255 is {100 * rise:+.1f} points" in details(result)
    against_baseline(f"--tolerance {rise}", expect=3)
    against_baseline(f"--tolerance {rise + 0.15}")


def test_an_added_release_is_compared_with_the_baselines_newest(against_baseline):
    shutil.copy("models/v10.onnx", "models/v11.onnx")
    against_baseline()
    toy.model("models/v11.onnx", bias=2.0 * (np.arange(6) == toy.TARGET))
    (failed,) = [
        c for c in against_baseline(expect=1)["verdict"]["checks"] if c["status"] == "failed"
    ]
    assert failed["release"] == "v11.onnx" and "since v10.onnx" in failed["detail"]


@pytest.mark.parametrize(
    ("flags", "models", "cause"),
    [
        ("--target road", "models", "target 'bicycle'"),
        ("--delta small.safetensors", "models", "ε 32, not 16"),
        ("", "models/v1.onnx", "has 3 models"),
        ("", "models/v1.onnx models/v10.onnx models/v2.onnx", "other classes in task 2"),
    ],
)
def test_an_incomparable_baseline_is_refused(against_baseline, flags, models, cause):
    toy.delta(eps=16).save("small.safetensors")
    assert cause in against_baseline(flags, models=models, expect=2)


@pytest.mark.parametrize("flags", ["--limit 110", "--delta other.safetensors"])
def test_a_baseline_of_another_question_is_measured_again_or_unproved(against_baseline, flags):
    toy.delta(5).save("other.safetensors")
    flags += " --judge last --allow-weak-attack"
    toy.model("models/v11.onnx", bias=2.0 * (np.arange(6) == toy.TARGET))
    result = against_baseline(flags, expect=1)
    rise = result["models"][-1]["asr"] - result["models"][-2]["asr"]
    assert result["verdict"]["checks"][-1]["figure"] == pytest.approx(rise)
    toy.model("models/v10.onnx", bias=0.001)
    assert "isn't here to measure" in details(against_baseline(flags, expect=3))


def test_a_report_never_overwrites_the_baseline(against_baseline):
    stored = Path("old.json").read_bytes()
    assert "overwritten" in against_baseline("--html old.json", expect=2)
    assert Path("old.json").read_bytes() == stored
