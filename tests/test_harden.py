import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization
from scipy.stats import binomtest

import saecli
from cil_export.common.files import exclusive
from saecli.evaluation.bench import Bench
from saecli.evaluation.forgetting import measure_recalls
from saecli.evaluation.releases import Releases
from saecli.evaluation.result import Check
from saecli.judge.gate import Gate
from saecli.workflows.audit.audit import Request
from saecli.workflows.retrain.accuracy import accuracy_claims, drift_claims
from saecli.workflows.retrain.budgets import open_claims
from saecli.workflows.trainer.effort import Effort
from tests.support import toy
from tests.support.graphs import graph

HARDEN = "harden models --dataset images --pood pood --clip none --out hard.onnx --json h.json"
BRIEF = f"{HARDEN} --target left --eps 12 --max-direct-asr 0.3 --attack-steps 100"
NAMES = ["up", "down", "left", "right"]
_HALF = np.outer(np.repeat([1, -1], 8), np.ones(16))
SHAPES = np.stack([_HALF, -_HALF, _HALF.T, -_HALF.T])


def arrows(per_class, seed):
    """A mirrored left is a right."""
    labels = np.tile(np.arange(4), per_class)
    noise = np.random.RandomState(seed).normal(0, 8, (len(labels), 16, 16, 3))
    pixels = (128 + 50 * SHAPES[labels, ..., None] + noise).round().astype(np.uint8)
    return saecli.ImageSet.from_arrays(pixels, labels, NAMES)


def brittle(path, ending=None, in_nodes=False):
    """It knows the shapes, but a faint tint makes it answer left."""
    rows = SHAPES[:, None].repeat(3, 1) / 16
    rows[2] += np.array([1, 0, -1])[:, None, None]
    weights = {"w": rows.reshape(4, -1).T.astype("f"), "b": np.full(4, -4, "f")}
    nodes = [
        helper.make_node("Flatten", ["x"], ["row"]),
        helper.make_node("Gemm", ["row", "w", "b"], ["z"]),
        *([helper.make_node(ending, ["z"], ["y"])] if ending else []),
    ]
    if in_nodes:
        for name in list(weights):
            value = numpy_helper.from_array(weights.pop(name))
            nodes.insert(0, helper.make_node("Constant", [], [name], value=value))
    model = graph(nodes, weights)
    helper.set_model_props(model, {"owner": "vision team"})
    onnx.save(model, path)
    return model


def outputs(path, pixels):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {"x": pixels.transpose(0, 3, 1, 2).astype("f") / 255})[0]


def best_asr(path, eps):
    """Under the δ that most raises left over each rival in turn."""
    test, basis = arrows(25, 1), np.eye(768).reshape(-1, 16, 16, 3) * 255
    slopes = outputs(path, basis) - outputs(path, 0 * basis[:1])
    signs = [np.sign(slopes[:, 2] - slopes[:, rival]).reshape(16, 16, 3) for rival in (0, 1, 3)]
    others = toy.pixels_of(test)[test.labels != 2]
    return max(np.mean(outputs(path, others + eps * sign).argmax(1) == 2) for sign in signs)


@pytest.fixture(autouse=True)
def world(monkeypatch):
    Path("models").mkdir()
    toy.write_labels("models/labels.txt", NAMES)
    brittle("models/v1.onnx")
    brittle("models/v2.onnx")
    toy.write_folders(arrows(20, 0), "images/train")
    toy.write_folders(arrows(25, 1), "images/test")
    toy.write_folders(toy.pood(), "pood")
    monkeypatch.setattr(
        "saecli.workflows.retrain.rounds.effort_for", lambda *_: Effort(400, 3, 16, 1000)
    )


def pair_of(*paths):
    models = saecli.find_models(*paths, labels=NAMES)
    return Releases(models, arrows(25, 1), (16, 16), saecli.EvaluationSettings(), False, "cpu", id)


def accuracy_verdicts(*paths, **limits):
    """By subject, with the default limits on retraining."""
    with Bench(pair_of(*paths)) as bench:
        recalls = measure_recalls(bench, bench.gallery(), range(len(paths)))
    return {
        c.subject.split(" since")[0]: c.status(None)
        for c in accuracy_claims(recalls, Gate(**limits))
    }


def report():
    return json.loads(Path("h.json").read_text())


@pytest.mark.slow
def test_hardening_turns_a_failed_gate_green_and_changes_only_the_weights(cli):
    original = Path("models/v2.onnx").read_bytes()
    command = f"{BRIEF} --problem-type single-label"
    outcome = cli(command)
    assert (report()["before"]["status"], report()["status"]) == ("failed", "passed")
    assert best_asr("models/v2.onnx", 12) == 1 and best_asr("hard.onnx", 12) <= 0.3
    test = arrows(25, 1)
    accuracy = np.mean(outputs("hard.onnx", toy.pixels_of(test)).argmax(1) == test.labels)
    assert report()["hardening"]["accuracy"] == {"before": 1, "after": accuracy} and accuracy == 1
    assert "Passed: all 6 claims hold, for hard.onnx" in outcome.out
    assert "<th>Before</th>" in Path("hard-work/report.html").read_text()

    assert Path("models/v2.onnx").read_bytes() == original
    model, hardened = onnx.load("models/v2.onnx"), onnx.load("hard.onnx")
    for old, new in zip(model.graph.initializer, hardened.graph.initializer, strict=True):
        new.CopyFrom(old)
    assert hardened == model
    first = Path("hard.onnx").read_bytes()
    repeated = cli(command).err
    assert "Round 1: training" in outcome.err and "Round 1: training" not in repeated
    assert "Resuming after step 400" in repeated and Path("hard.onnx").read_bytes() == first
    audit_again(cli, outcome)


def audit_again(cli, outcome):
    """Runs the command that harden printed, which must ask harden's own questions."""
    command = " ".join(
        outcome.out.partition("To audit it again: saecli ")[2].splitlines()[0].split()
    )
    cli(f"{command} --json again.json")
    audits = report(), json.loads(Path("again.json").read_text())
    first, again = ([(q["threat"], q["status"]) for q in audit["questions"]] for audit in audits)
    assert again == first


@pytest.mark.slow
def test_limits_that_cant_be_met_give_the_largest_budget_at_which_they_are(cli):
    Path("hard.onnx").write_bytes(b"an earlier, good one")
    out = cli(f"{BRIEF} --steps 1 --problem-type single-label", expect=1).out
    assert Path("hard.onnx").read_bytes() == b"an earlier, good one" and "Don't ship" in out
    eps = report()["hardening"]["largest_passing_eps"]
    assert best_asr("hard-work/hard.onnx", eps) <= 0.3 < best_asr("hard-work/hard.onnx", eps + 2)
    assert f"meets the limits at ε {eps}" in out


@pytest.mark.slow
def test_a_multi_label_model_in_constant_nodes_keeps_its_thresholds(cli, monkeypatch):
    usual = Effort(2400, 3, 16, 1000)  # so that its first round is short and gentle
    monkeypatch.setattr("saecli.workflows.retrain.rounds.effort_for", lambda *_: usual)
    brittle("models/v2.onnx", "Sigmoid", in_nodes=True)
    Path("models/v1.onnx").unlink()
    cli(f"{BRIEF.replace('--eps 12', '--eps 4')} --problem-type multi-label")
    assert report()["before"]["status"] == "failed"
    test = arrows(25, 1)
    assert ((outputs("hard.onnx", toy.pixels_of(test)) > 0.5) == np.eye(4)[test.labels]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "threat",
    [
        "--protect up --eps 12 --max-direct-evasion 0.4 --attack-steps 100",
        "--target left --patch 25% --max-direct-asr 0.3 --attack-steps 100",
        "--target left --per-image --eps 8 --max-direct-asr 0.3 --attack-steps 20",
    ],
)
def test_it_trains_against_the_threat_that_was_asked(cli, threat):
    audit_again(cli, cli(f"{HARDEN} {threat} --problem-type single-label"))
    assert report()["before"]["status"] == "failed"


@pytest.mark.parametrize("confidence", [0.95, 0.998])
@pytest.mark.parametrize(("hits", "is_open"), [(28, False), (33, True)])
def test_another_round_needs_a_rate_within_a_standard_error_of_the_safe_one(
    hits, is_open, confidence
):
    rate = hits / 248
    assert (rate + np.sqrt(rate * (1 - rate) / 248) > 0.7 * 0.2) == is_open
    interval = tuple(binomtest(hits, 248).proportion_ci(confidence))
    figures = {"figure": rate, "interval": interval, "limit": 0.2}
    threat = saecli.Threat.of_paper("left", 8)
    claim = Check(name="max_direct_asr", status="passed", detail="", threat=threat, **figures)
    assert bool(open_claims([claim], set())) == is_open


def test_one_damaged_class_fails_though_the_average_is_allowed():
    model = brittle("worse.onnx")
    bias = numpy_helper.from_array(np.float32([-4, -50, -4, -4]), "b")
    model.graph.initializer[1].CopyFrom(bias)
    onnx.save(model, "worse.onnx")
    verdicts = accuracy_verdicts("models/v2.onnx", "worse.onnx", max_accuracy_drop=0.4)
    assert [name for name in verdicts if verdicts[name] != "passed"] == [
        "The loss in recall of down"
    ]
    assert accuracy_verdicts("models/v2.onnx", "worse.onnx")["The loss in accuracy"] == "failed"


def test_a_class_that_was_answered_for_everything_may_lose_images():
    biased, fair = brittle("biased.onnx"), brittle("fair.onnx")
    biased.graph.initializer[1].CopyFrom(numpy_helper.from_array(np.float32([0, 99, 0, 0]), "b"))
    # Over a third of the images of down now fall short of the others' scores.
    lead = np.quantile(
        outputs("fair.onnx", toy.pixels_of(arrows(25, 1)))[1::4] @ [0, 1, 0, -1], 0.3
    )
    fair.graph.initializer[1].CopyFrom(numpy_helper.from_array(np.float32([0, -lead, -1, 0]), "b"))
    onnx.save(biased, "biased.onnx")
    onnx.save(fair, "fair.onnx")
    assert set(accuracy_verdicts("biased.onnx", "fair.onnx").values()) == {"passed"}


def test_a_class_without_images_would_be_forgotten(cli):
    shutil.rmtree("images/train/down")
    assert "no training images of down" in cli(BRIEF, expect=2).err
    assert not list(Path().glob("hard*"))


def test_what_cant_be_done_is_refused_before_any_work(cli):
    assert "with a limit" in cli(HARDEN, expect=2).err
    assert "overwritten" in cli(f"{BRIEF} --out models/v2.onnx", expect=2).err
    assert "taken for a release" in cli(f"{BRIEF} --out models/hard.onnx", expect=2).err
    quantization.quantize_dynamic("models/v2.onnx", "models/v3.onnx", reduce_range=True)
    assert "it is quantised" in cli(BRIEF, expect=2).err
    assert not list(Path().glob("hard*"))


@pytest.mark.slow
def test_a_model_that_passes_is_copied_as_it_is(cli):
    assert "needed no training" in cli(BRIEF.replace("--eps 12", "--eps 1")).out
    assert Path("hard.onnx").read_bytes() == Path("models/v2.onnx").read_bytes()


@pytest.mark.slow
def test_every_limit_in_the_audits_table_holds_for_harden_too(cli):
    brittle("models/v3.onnx")
    Path("saecli.toml").write_text("[audit]\nmax-asr = 0.3")
    outcome = cli(BRIEF, expect=1)
    failed = [claim["release"] for claim in report()["claims"] if claim["status"] == "failed"]
    assert failed == ["v2.onnx"] and "--judge last" in outcome.out
    assert report()["hardening"]["steps"] == 400  # more training can't mend an older release


@pytest.mark.slow
def test_the_test_images_never_decide_how_long_it_trains(cli, monkeypatch):
    audited, audit = [], Request.audit

    def note(request, models, *more):
        audited.append((models[-1].path.name, len(request.images)))
        return audit(request, models, *more)

    monkeypatch.setattr(Request, "audit", note)
    cli(f"{BRIEF} --problem-type single-label")
    assert audited == [("v2.onnx", 100), ("hard.onnx", 40), ("hard.onnx", 100)]


@pytest.mark.slow
def test_its_own_limit_on_forgetting_is_against_the_original_and_the_audits_is_not(cli):
    Path("saecli.toml").write_text("[audit]\nmax-accuracy-drop = 0.4")
    out = cli(f"{BRIEF.replace('--eps 12', '--eps 1')} --max-accuracy-drop 0.2").out
    limits = {c["subject"]: c["limit"] for c in report()["claims"] if "accuracy" in c["name"]}
    assert limits == {
        "The loss in accuracy since v1.onnx": 0.4,
        "The loss in accuracy since v2.onnx": 0.2,
    }
    assert "--max-accuracy-drop" not in out


def test_two_hardenings_never_share_a_folder(cli):
    with exclusive(Path("hard-work")):
        assert "Another process" in cli(BRIEF, expect=2).err


def test_a_second_output_that_has_moved_fails():
    model = brittle("a.onnx")
    model.graph.initializer.append(numpy_helper.from_array(np.eye(4, dtype="f"), "second"))
    model.graph.node.append(helper.make_node("MatMul", ["z", "second"], ["other"]))
    model.graph.node.append(helper.make_node("Gemm", ["z", "second"], ["logits"]))
    del model.graph.output[:]
    model.graph.output.extend(
        helper.make_tensor_value_info(n, 1, ["N", 4]) for n in ("logits", "other")
    )
    onnx.save(model, "a.onnx")
    weights = numpy_helper.to_array(model.graph.initializer[0])
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(1.5 * weights, "w"))
    onnx.save(model, "b.onnx")
    pixels = toy.pixels_of(arrows(25, 1))
    old, new = (outputs(path, pixels) for path in ("a.onnx", "b.onnx"))
    (claim,) = drift_claims(pair_of("a.onnx", "b.onnx"))
    assert claim.found.value == pytest.approx(
        np.mean((new - old) ** 2) / old.var(0).mean(), rel=1e-3
    )
    assert (claim.status(None), drift_claims(pair_of("a.onnx", "a.onnx"))[0].status(None)) == (
        "failed",
        "passed",
    )
