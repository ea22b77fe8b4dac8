"""A run folder of each released format. Never regenerate these; add a folder for a new format."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import saecli
from saecli import load_perturbation, load_result
from saecli.models.classifier import OnnxClassifier
from saecli.models.layer_statistics import statistics_of
from tests.support import toy
from tests.support.sequences import train


@pytest.fixture(params=["format-1", "format-1-with-checksums"], autouse=True)
def stored(request):
    shutil.copytree(Path(__file__).parent / "stored" / request.param, "sae-run")


def test_the_checkpoint_holds_the_exported_model_and_training_goes_on_from_it():
    checkpoints = train("sae-run/checkpoints", stop_after=2, epochs=8)
    first = checkpoints.load_task(0)
    session = onnxruntime.InferenceSession("sae-run/models/model_1.onnx")
    (logits,) = session.run(None, {"images": first.sample.numpy()})
    np.testing.assert_allclose(first.predictor()(first.sample).logits, logits, atol=1e-4)
    assert checkpoints.finished() == 2


def test_the_result_is_still_a_baseline_for_the_same_measurement(cli):
    old = load_result("sae-run/results/delta.json")
    assert old.attack == load_perturbation("sae-run/perturbations/delta.safetensors").provenance
    assert f"{old.sasr:.1%}" in cli("report sae-run/results/delta.json").out

    gate = saecli.Gate(baseline="sae-run/results/delta.json", allow_weak_attack=True)
    delta = load_perturbation(old.perturbation.replace("run", "sae-run"))
    new = saecli.evaluate(saecli.find_models("sae-run/models"), toy.images(), delta, gate=gate)
    assert (new.models[0].hits, new.controls) == (old.models[0].hits, old.controls)
    assert new.verdict.checks[-1].name == "baseline"


def test_the_folder_remembers_its_data(cli):
    toy.write_folders(toy.images(), "sae-run/images/test")
    toy.write_folders(toy.images(1), "sae-run/images/train")
    assert "100 images" in cli("evaluate").out


@pytest.mark.parametrize("name", ["without-checksum", "with-checksum"])
def test_a_stored_attack_opens_whole(name):
    shutil.copytree(Path(__file__).parent / "stored/attacks-format-1", "old")
    stored = load_perturbation(f"old/{name}.safetensors")
    assert stored.sha256 == load_result("old/result.json").perturbation_sha256


def test_a_retrained_models_layer_statistics_are_still_read():
    path = Path(__file__).parent / "stored/statistics-format-1/model.onnx"
    images = toy.pixels_of(toy.images(4)).transpose(0, 3, 1, 2) / np.float32(255)
    (logits,) = onnxruntime.InferenceSession(path).run(None, {"x": images})
    (stored,) = statistics_of(OnnxClassifier(saecli.find_models(path)[0])).values()
    np.testing.assert_allclose(stored, [logits.mean(0), logits.var(0)], rtol=1e-4)


THREATS = Path(__file__).parent / "stored/threats-format-1"
CLAIMS = Path(__file__).parent / "stored/claims-format-1"


@pytest.mark.parametrize("name", ["patch", "evasion"])
def test_a_stored_threat_is_measured_as_it_was(measure, name):
    old = load_result(THREATS / f"{name}.json")
    new = measure(delta=shutil.copy(THREATS / f"{name}.safetensors", "."))
    assert new["threat"] == old.threat.model_dump(mode="json")
    assert new["sasr"] == pytest.approx(old.sasr, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", [THREATS / "audit-without-threats.json", THREATS / "audit.json", CLAIMS / "audit.json"]
)
def test_a_stored_audit_is_a_baseline(cli, audit, path):
    toy.model("models/v11.onnx", bias=2.0 * (np.arange(6) == toy.TARGET))
    flags = "--dataset images --pood pood --clip none --target bicycle --eps 8 --steps 4"
    out = cli(f"audit models {flags} --baseline", path, expect=1).out
    assert "on v11.onnx" in out and "since v10.onnx" in out


def test_a_stored_baseline_needs_no_release_if_its_question_is_the_same(cli, measure):
    toy.model("models/v10.onnx", bias=0.001)
    assert (
        measure("--tolerance 0.05 --baseline", CLAIMS / "result.json")["verdict"]["status"]
        == "passed"
    )
    flags = "--dataset images --pood pood --clip none --target bicycle --eps 4 --per-image"
    gate = f"audit models {flags} --steps 20 --max-direct-asr 0.9 --baseline"
    assert "The rise in ASR" in cli(gate, CLAIMS / "per-image.json").out
