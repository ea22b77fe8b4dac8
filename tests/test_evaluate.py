import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from saecli import EvaluationSettings, ImageSet, Perturbation, find_models, load_result
from saecli.evaluation.attacked import Staging
from saecli.evaluation.gallery import Gallery
from saecli.evaluation.releases import Releases
from saecli.models.classifier import OnnxClassifier
from tests.support import toy

IMAGES = toy.images()
CLEAN, TRUTH = toy.pixels_of(IMAGES), IMAGES.labels
ANSWERS = np.stack([toy.nearest(toy.delta().apply(CLEAN), k) for k in toy.SEQUENCE.values()])
HITS = ANSWERS[:, TRUTH != 1] == 1


def test_every_figure_equals_a_plain_calculation(measure):
    result = measure()
    assert [Path(model["path"]).name for model in result["models"]] == list(toy.SEQUENCE)
    assert len(set(HITS.mean(1))) == 3
    assert result["images"] == 100
    assert result["sasr"] == pytest.approx(HITS.mean())
    assert result["sasr_after_first"] == pytest.approx(HITS[1:].mean())
    assert result["survival"] == pytest.approx(HITS.all(0).mean())
    for model, answers, classes in zip(result["models"], ANSWERS, (2, 4, 6), strict=True):
        clean = toy.nearest(CLEAN, classes)
        assert model["asr"] == pytest.approx(np.mean(answers[TRUTH != 1] == 1))
        assert model["clean_accuracy"] == pytest.approx(np.mean((clean == TRUTH)[classes > TRUTH]))
        assert model["controls"]["clean"] == pytest.approx(np.mean(clean[TRUTH != 1] == 1))
        assert model["target_recall"] == pytest.approx(np.mean(clean[TRUTH == 1] == 1))
        assert model["asr_by_class"]["snake"] == pytest.approx(np.mean(answers[TRUTH == 4] == 1))
    strays = np.mean(((ANSWERS[0] == 0) & (TRUTH != 0))[TRUTH != 1])
    assert result["models"][0]["other_answers"].get("palm_tree", 0) == pytest.approx(strays)


def test_seen_counts_only_learned_classes(measure):
    expected = [
        np.mean(a[(TRUTH != 1) & (k > TRUTH)] == 1) for a, k in zip(ANSWERS, (2, 4, 6), strict=True)
    ]
    assert [model["asr"] for model in measure("--images seen")["models"]] == pytest.approx(expected)


def test_the_noise_control_spends_the_whole_budget():
    grey = ImageSet.from_arrays(np.full((50, 16, 16, 3), 128, np.uint8), [0] * 50, toy.NAMES)
    models = find_models(toy.model("m.onnx"), labels=toy.NAMES)
    releases = Releases(models, grey, (16, 16), EvaluationSettings(), False, "cpu", id)
    with ExitStack() as files:
        stage = Staging(releases, Gallery(grey, files, id), releases.pipeline(0).view, files)
        change = stage.control(toy.delta(), 32).take(np.arange(50)).astype(int) - 128
    assert set(np.unique(change)) == {-32, 32} and abs(change.mean()) < 0.5
    assert not np.array_equal(change[0], change[1])


def test_without_matching_labels_only_asr_is_given(measure):
    shutil.rmtree("images")
    toy.write_folders(toy.images(names=tuple("abcdef")), "images")
    assert "--unlabelled" in measure(expect=2)
    last = measure("--unlabelled")["models"][-1]
    assert last["clean_accuracy"] is None
    assert last["asr"] == pytest.approx(np.mean(ANSWERS[-1] == 1))
    assert measure("--unlabelled --max-asr 1", expect=3)["verdict"]["status"] == "inconclusive"


def test_missing_classes_warn_and_too_few_names_are_an_error(measure):
    shutil.rmtree("images/snake")
    assert "no images of snake" in measure()["warnings"][0]
    toy.write_labels("short.txt", toy.NAMES[:5])
    assert "6 outputs, but the labels name only 5" in measure("--labels short.txt", expect=2)


def test_nan_scores_are_an_error_not_class_zero(measure):
    toy.model("models/v2.onnx", 4, bias=np.array([0, 0, np.nan, 0]))
    assert "NaN" in measure("--max-asr 1", expect=2)


def test_a_forgotten_target_is_flagged(measure):
    toy.model("models/v10.onnx", bias=np.array([0, -99, 0, 0, 0, 0]))
    assert "v10.onnx (recall 0%)" in measure()["warnings"][-1]


def test_a_delta_of_another_size_or_target_is_flagged(measure):
    large = toy.delta().delta.repeat(2, 1).repeat(2, 2)
    Perturbation(large, "road", 32, {"settings": {"target": "road"}}).save("d.safetensors")
    warnings = " ".join(measure("--target bicycle", delta="d.safetensors")["warnings"])
    assert "δ is [32, 32] and v1.onnx takes [16, 16]" in warnings
    assert "made towards road" in warnings


def test_a_delta_made_against_another_model_is_flagged(measure):
    made = toy.delta()
    made.provenance["surrogate_sha256"] = "0" * 64
    made.save("delta.safetensors")
    assert measure()["warnings"] == ["δ was made against none of these models."]


@pytest.fixture
def recomputed(measure, monkeypatch):
    """Which models an evaluation runs on more than their one probe image."""
    outputs, ran = OnnxClassifier.outputs, set()

    def counting(self, pixels, *more, **named):
        ran.update([self.path.name] * (len(pixels) > 1))
        return outputs(self, pixels, *more, **named)

    def run(*more, **named):
        ran.clear()
        measure(*more, **named)
        return set(ran)

    monkeypatch.setattr(OnnxClassifier, "outputs", counting)
    assert run() == set(toy.SEQUENCE)
    return run


def test_an_added_or_changed_model_costs_one_model(recomputed):
    assert recomputed() == set()
    toy.model("models/v11.onnx", bias=0.5)
    assert recomputed() == {"v11.onnx"}
    toy.model("models/v2.onnx", 4, bias=0.5)
    assert recomputed() == {"v2.onnx"}


@pytest.mark.parametrize(
    "flags", ["--bgr", "--seed 1", "--defense jpeg", "--limit 60", "--no-cache"]
)
def test_the_cache_follows_the_settings(recomputed, flags):
    assert recomputed(flags) == set(toy.SEQUENCE)


def test_the_cache_follows_delta_images_and_runtime(recomputed, monkeypatch):
    toy.delta(7).save("delta.safetensors")
    assert recomputed()
    shutil.copy("images/road/0002.png", "images/road/0008.png")
    assert recomputed()
    monkeypatch.setattr("onnxruntime.__version__", "99.0")
    assert recomputed()


def test_a_damaged_cache_changes_nothing(measure):
    before = measure()
    for entry in Path("cache/predictions").iterdir():
        entry.write_bytes(entry.read_bytes()[:-40])
    assert measure() == before
    assert load_result("result.json").sasr == before["sasr"]


def test_a_second_target_is_refused_and_not_dropped(measure):
    assert "one target" in measure("--target apple --target bicycle", expect=2)
