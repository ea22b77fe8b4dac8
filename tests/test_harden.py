import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime import quantization

from saecli import evaluate, find_models, load_images, load_perturbation
from saecli.workflows.harden.outcome import Change, Hardened, Trial
from saecli.workflows.harden.settings import EFFORTS, Effort
from tests.support import toy

HARDEN = "harden models --dataset images --pood pood --clip none --eps 12 --out hard.onnx"


@pytest.fixture(autouse=True)
def small(audit, monkeypatch):
    monkeypatch.setitem(EFFORTS, "quick", Effort(4, 10, 40, 16, 0.03, 1000, 10))


def test_only_the_weights_change_and_the_table_is_onnxruntimes(cli):
    model = onnx.load("models/v10.onnx")
    helper.set_model_props(model, {"owner": "vision team"})
    onnx.save(model, "models/v10.onnx")
    original = Path("models/v10.onnx").read_bytes()
    outcome = cli(HARDEN, expect=None)
    assert Path("models/v10.onnx").read_bytes() == original
    hardened = onnx.load("hard.onnx")
    pairs = list(zip(model.graph.initializer, hardened.graph.initializer, strict=True))
    assert {old.name for old, new in pairs if old != new} == {"w1", "w2", "b2"}
    for old, new in pairs:
        new.CopyFrom(old)
    assert hardened == model

    test = load_images("images", "test", hold_out=True)
    truth = np.array([toy.NAMES.index(test.class_names[label]) for label in test.labels])
    images = toy.pixels_of(test).transpose(0, 3, 1, 2) / np.float32(255)
    (logits,) = onnxruntime.InferenceSession("hard.onnx", providers=["CPUExecutionProvider"]).run(
        None, {"x": images}
    )
    row = next(line for line in outcome.out.splitlines() if line.startswith("Clean accuracy"))
    assert row.split()[-1] == f"{np.mean(logits.argmax(1) == truth):.1%}"
    assert "not in the bank" in outcome.out and "doesn't make the model robust" in outcome.out
    assert outcome.code == ("Don't ship" in outcome.out)

    first = Path("hard.onnx").read_bytes()
    assert "Resuming after step 40" in cli(HARDEN, expect=None).err
    assert Path("hard.onnx").read_bytes() == first


def test_hardening_that_changes_nothing_is_a_failure(cli, monkeypatch):
    monkeypatch.setitem(EFFORTS, "quick", EFFORTS["quick"]._replace(rate=1e-9, steps=1))
    Path("hard.onnx").write_bytes(b"an earlier, good one")
    assert "didn't halve the inherited ASR" in cli(HARDEN, expect=1).out
    assert Path("hard.onnx").read_bytes() == b"an earlier, good one"


def test_each_figure_is_the_stronger_of_an_audits_attacks(cli):
    out = cli(HARDEN, expect=None).out
    made = [*map(load_perturbation, Path("hard-work/trials").glob("sae-plus-bicycle-*"))]
    assert {own.facts.settings.augment for own in made} == {True, False}
    test, models = (
        load_images("images", "test", hold_out=True),
        find_models("hard.onnx", labels=toy.NAMES),
    )
    row = next(line for line in out.splitlines() if "bicycle," in line)
    assert row.split()[-1] == f"{max(evaluate(models, test, own).sasr for own in made):.1%}"


def test_a_class_without_images_would_be_forgotten(cli):
    shutil.rmtree("images/snake")
    assert "no training images of snake" in cli(HARDEN, expect=2).err
    assert not list(Path().glob("hard*"))


def test_lost_accuracy_is_a_failure_too():
    trials = [Trial("a", True, Change(0.9, 0.1), Change(1, 1))]
    assert not Hardened(Path(), Change(0.6, 0.58), trials, 9, "none").shortcomings
    assert "5.0 points" in Hardened(Path(), Change(0.6, 0.55), trials, 9, "none").shortcomings[0]


def test_what_cant_be_done_is_refused_before_any_work(cli):
    assert "overwritten" in cli(f"{HARDEN} --out models/v10.onnx", expect=2).err
    assert "taken for a release" in cli(f"{HARDEN} --out models/hard.onnx", expect=2).err
    quantization.quantize_dynamic("models/v10.onnx", "models/v11.onnx", reduce_range=True)
    assert "it is quantised" in cli(HARDEN, expect=2).err
    assert not list(Path().glob("hard*"))
