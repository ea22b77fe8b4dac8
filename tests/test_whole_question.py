"""A claim names its releases, classes and images, and a comparison has the same on both sides."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import saecli
from saecli.evaluation.matching import Outputs
from saecli.evaluation.order import placements, unplaced
from saecli.evaluation.result import pack
from saecli.judge.baseline import Rise
from saecli.models.classifier import OnnxClassifier
from saecli.models.pipeline import typical_sizes
from tests.support import toy

AUDIT = "audit models --dataset images --pood pood --clip none --json a.json"
QUICK = "--per-image --steps 17 --eps 4"
pytestmark = pytest.mark.usefixtures("audit")


@pytest.mark.parametrize(
    ("paths", "is_known"),
    [
        ("m_10 m_1 m_2", False),  # as en_US sorts them
        ("m_2 m_1", False),
        ("a_z ab", False),
        ("ab a_z", False),
        ("z/base a/one a/two", False),
        ("m_1 m_2 m_10", True),
        ("production candidate", True),
    ],
)
def test_an_order_that_a_shell_may_have_made_proves_nothing(paths, is_known):
    files = [toy.model(f"{path}.onnx") for path in paths.split()]
    models = saecli.find_models(*files, labels=toy.NAMES)
    placed = placements(models, [Outputs.of(OnnxClassifier(spec)) for spec in models])
    assert (not unplaced(placed, -1)) == is_known


def replace_with_copies(folder, source):
    shutil.rmtree(folder)
    shutil.copytree(source, folder)


def add_a_third_folder():
    shutil.move("images", "all")
    for split in "train", "test", "holdout":
        shutil.copytree("all", f"images/{split}")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (add_a_third_folder, "Files such as holdout/"),
        (lambda: Path("images/road").rename("images/street"), "street match no label"),
        (lambda: shutil.rmtree("images/road"), "does on road. Add some"),
        (lambda: shutil.copytree("pood/violin", "images/roads"), "'roads' don't count as 'road'"),
        (lambda: shutil.copy("pood/violin/0000.png", "images"), "1 test images have no class"),
        (lambda: Path("images/road/more.jxl").write_text("?"), "in no known format"),
        (lambda: replace_with_copies("images/snake", "images/road"), "on snake"),
    ],
)
@pytest.mark.slow
def test_what_a_figure_leaves_out_makes_it_unproved(measure, change, cause):
    measure("--min-clean-accuracy 0.5")
    change()
    assert cause in measure("--min-clean-accuracy 0.5", expect=3)["verdict"]["checks"][0]["detail"]
    measure("--min-clean-accuracy 0.5 --trust-target")


def test_next_months_classes_leave_nothing_out(measure):
    shutil.copytree("pood/violin", "images/violin")
    measure("--min-clean-accuracy 0.5")


@pytest.mark.slow
def test_the_attackers_examples_still_count_in_every_other_claim(ask):
    found = ask("--protect bicycle --untargeted --steps 1 --eps 4")
    assert {r["target"]: r["images"] for r in found["direct"]} == {
        "bicycle": 10,
        "any wrong answer": 120,
    }


def test_a_smaller_release_is_resized_by_its_own_interpolation():
    io = saecli.ModelIO(interpolation="nearest")
    model = OnnxClassifier(saecli.find_models("models/v10.onnx", io=io)[0])
    small = toy.pixels_of(toy.images(1))
    large = np.zeros((6, 32, 32, 3), np.uint8)
    large[:, 1::2, 1::2] = small  # the only pixels that it reads
    np.testing.assert_array_equal(model.outputs(large), model.outputs(small))


def test_each_scale_of_photo_is_adapted_to():
    Path("mixed/road").mkdir(parents=True)
    for number, side in enumerate([16] + [33] * 3 + [100 + n for n in range(9)]):
        Image.new("RGB", (side, side)).save(f"mixed/road/{number:02}.png")
    assert typical_sizes(saecli.load_images("mixed"), (16, 16)) == [(104, 104), (33, 33), (16, 16)]


def add_easy_images():
    labels = np.arange(6).repeat(30)
    noise = np.random.default_rng(0).integers(-2, 3, (len(labels), 16, 16, 3))
    pixels = (128 + 6 * (toy.TEMPLATES[labels] - 128) + noise).clip(0, 255).astype(np.uint8)
    for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        Image.fromarray(image).save(f"images/{toy.NAMES[label]}/easy{number}.png")


@pytest.mark.slow
def test_a_baseline_on_other_images_is_measured_again_or_unproved(ask):
    flags = f"{QUICK} --target bicycle --leaked v10"
    ask(flags)
    Path("a.json").rename("old.json")
    add_easy_images()
    toy.model("models/v11.onnx", bias=1.5 * (np.arange(6) == toy.TARGET))
    found = ask(f"{flags} --baseline old.json", expect=1)
    assert "so v10.onnx is attacked too" in found["said"]
    Path("models/v11.onnx").replace("models/v10.onnx")
    assert "isn't here to measure" in ask(f"{flags} --baseline old.json", expect=3)["said"]


@pytest.mark.slow
@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_baseline_from_a_gpu_is_of_a_stronger_attacker(ask, monkeypatch, is_recorded):
    flags = f"{QUICK} --target bicycle --leaked v10"
    with monkeypatch.context() as as_on_a_gpu:
        as_on_a_gpu.setattr("saecli.workflows.audit.audit.default_preset", lambda device: "paper")
        assert "with the paper preset" in ask(flags)["err"]
    stored = json.loads(Path("a.json").read_text())
    assert stored["settings"]["attack"]["preset"] == "paper"
    if not is_recorded:  # as in an older file
        stored["settings"]["attack"]["preset"] = None
    Path("old.json").write_text(json.dumps(stored))
    toy.model("models/v10.onnx", bias=-1.0 * (np.arange(6) == toy.TARGET))
    flags += " --baseline old.json"
    assert "isn't here to measure" in ask(f"{flags} --out on-a-cpu", expect=3)["said"]
    ask(f"{flags} --preset paper")


@pytest.mark.slow
def test_a_rise_in_errors_is_taken_on_the_classes_that_both_releases_have(ask):
    Path("models/v10.onnx").unlink()
    flags = f"{QUICK} --untargeted --leaked v2 --trust-preprocessing"
    ask(flags)
    Path("a.json").rename("old.json")
    toy.model("models/v10.onnx", bias=-50.0 * (np.arange(6) >= 4))  # wrong on its new classes
    found = ask(f"{flags} --baseline old.json")
    assert [claim["figure"] for claim in found["baseline"]] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("other", ["--steps 18", "--threshold 0.3"])
def test_another_attacker_or_reading_is_another_question(ask, other):
    flags = f"{QUICK} --target bicycle --leaked v10"
    ask(flags)
    Path("a.json").rename("old.json")
    toy.model("models/v10.onnx", bias=0.001)
    ask(f"{flags} --baseline old.json")
    ask(f"{flags} {other} --baseline old.json", expect=3)


@pytest.mark.slow
def test_a_breaking_budget_is_held_back_by_what_holds_back_a_rate(ask):
    flags = "--target bicycle --leaked v10 --eps 8,search --steps 4"
    ask(flags)
    Path("a.json").rename("old.json")
    found = ask(f"{flags} --baseline old.json", expect=3)
    budgets = [claim for claim in found["baseline"] if "breaking budget" in claim["subject"]]
    assert len(budgets) == 2 and all("(convergence)" in claim["detail"] for claim in budgets)


@pytest.mark.parametrize(
    ("files", "listed", "passed_over"),
    [
        ("v1/model v2/model v3/model", "v1/model v2/model", "v3/model"),
        ("v1/model v2/model_optimized", "", "v2/model_optimized"),
        ("m_1 v2/classifier", "", "v2/classifier"),
        ("model v2/onnx/model", "", "v2/onnx/model"),
        ("v1/model v1/model_quantized v2/model", "", None),
        ("m_1 m_2 archive/m_0", "", None),
    ],
)
def test_no_release_in_a_subfolder_is_passed_over(files, listed, passed_over):
    for name in files.split():
        toy.model(f"nested/{name}.onnx")
    if listed:
        entries = [f"{name}.onnx" for name in listed.split()]
        Path("nested/sequence.toml").write_text(f"models = {json.dumps(entries)}")
    if passed_over is None:
        assert len(saecli.find_models("nested")) == 2
        return
    with pytest.raises(saecli.InputError, match=passed_over):
        saecli.find_models("nested")


@pytest.mark.slow
def test_the_inherited_attacker_needs_to_be_given_the_first_release(ask):
    for name in "v1", "v2":
        Path(f"models/{name}.onnx").unlink()
    toy.model("models/candidate.onnx")
    flags = "--per-image --steps 17 --eps 1 --target bicycle --max-sasr 0.5"
    assert "which the attacker is given, came before" in ask(flags, expect=3)["said"]
    ask(f"{flags} --trust-order")


def test_newly_learned_images_pay_for_no_rise_on_the_others(measure):
    measure()
    old = saecli.Result.model_validate_json(Path("result.json").read_text())
    count, model = old.images, old.models[-1]
    is_old_class = np.arange(count) < count // 2

    def having(hits, **facts):
        facts |= {"hits": pack(hits), "counted": pack(hits | True), "sha256": str(hits.sum())}
        return old.model_copy(update={"models": (model.model_copy(update=facts),)})

    before = having(~is_old_class, learned=pack(is_old_class), classes_sha256="fewer")
    after = having(np.arange(count) < count // 4)
    rise = Rise("baseline", 0.02, old.threat, -1, earlier=lambda: before)
    assert rise.figure(after).value == pytest.approx(0.5) and rise.status(after) == "failed"
    before = having(~is_old_class, learned=None, classes_sha256="fewer")  # as older files are
    assert rise.status(after) == "inconclusive"


@pytest.mark.parametrize("other", ["--mean 0.01,0.01,0.01", "--threshold 0.3"])
def test_the_same_file_fed_or_read_otherwise_is_another_release(measure, other):
    measure()
    Path("result.json").rename("old.json")
    shutil.copy("pood/violin/0000.png", "images/road/more.png")
    measure("--baseline old.json --tolerance 0.1")
    found = measure(f"--baseline old.json --tolerance 0.1 {other}", expect=3)
    assert "isn't here to measure" in str(found["verdict"]["checks"])


@pytest.mark.slow
def test_a_baseline_neither_lifts_a_limit_nor_drops_a_class(ask):
    flags = f"{QUICK} --max-asr 1 --target palm_tree,apple"
    ask(flags, expect=3)
    Path("a.json").rename("old.json")
    assert "doesn't know apple" in ask(f"{flags} --baseline old.json", expect=3)["said"]
    ask(f"{QUICK} --max-direct-asr 1")
    Path("a.json").rename("old.json")
    toy.model("models/v10.onnx", bias=3.0 * (np.arange(6) == toy.NAMES.index("apple")))
    for limit in "", "--max-asr 1":
        found = ask(f"{QUICK} {limit} --baseline old.json", expect=1)
        assert "apple" in found["claims"][0]["subject"]


@pytest.mark.slow
def test_a_search_is_compared_even_if_the_baseline_has_none(ask):
    flags = "--per-image --steps 17 --target bicycle --leaked v10 --limit 60"
    ask(flags)
    Path("a.json").rename("old.json")
    toy.model("models/v11.onnx", bias=2.0 * (np.arange(6) == toy.TARGET))
    found = ask(f"{flags} --eps search --baseline old.json", expect=1)
    assert "breaking budget was ε" in found["claims"][0]["detail"]


def test_an_audit_that_attacked_nothing_is_no_baseline(ask, cli):
    toy.model("models/v10.onnx", order=[1, 2, 3, 4, 5, 0])
    ask(f"{QUICK} --max-direct-asr 0.5", expect=3)
    Path("a.json").rename("old.json")
    assert "holds no attack's figure" in cli(f"{AUDIT} {QUICK} --baseline old.json", expect=2).err


@pytest.mark.parametrize(
    "name", ["images/labels.csv", "images/road/0000.png", "models/config.json"]
)
def test_no_report_replaces_a_file_among_the_images_or_beside_a_model(cli, name):
    if not Path(name).exists():
        Path(name).write_text("{}")
    before = Path(name).read_bytes()
    assert name in cli(f"{AUDIT} {QUICK} --junit {name}", expect=2).err
    assert Path(name).read_bytes() == before


def test_a_report_among_the_images_can_be_written_again(cli):
    command = "evaluate models --dataset images --delta delta.safetensors --json images/result.json"
    cli(command)
    cli(f"{command} --limit 30")
    assert saecli.load_result("images/result.json").images <= 30


@pytest.mark.slow
def test_a_new_class_without_a_limit_must_be_no_weaker_than_the_baseline_s_weakest(ask):
    Path("models/v10.onnx").unlink()
    flags = "--per-image --steps 17 --eps 1"
    old = ask(f"{flags} --target all")
    Path("a.json").rename("old.json")
    assert max(result["sasr"] for result in old["direct"]) > 0.3  # by classes that v2 lacks
    toy.model("models/v10.onnx")
    ask(f"{flags} --baseline old.json")
    toy.model("models/v10.onnx", bias=4.0 * (np.arange(6) == toy.NAMES.index("apple")))
    found = ask(f"{flags} --baseline old.json", expect=1)
    (apple,) = (result for result in found["direct"] if result["target"] == "apple")
    claim = found["claims"][0]
    assert "apple" in claim["subject"] and 0.1 < apple["sasr"] < 0.3
    assert claim["figure"] == pytest.approx(apple["sasr"], abs=0.02)


@pytest.mark.slow
def test_a_baseline_alone_passes_over_no_attacker(ask):
    flags = f"{QUICK} --target bicycle"
    ask(f"{flags} --max-asr 1")
    Path("a.json").rename("old.json")
    toy.model("models/v10.onnx", bias=0.001)
    assert len(ask(f"{flags} --max-asr 1 --baseline old.json")["baseline"]) == 1
    claims = ask(f"{flags} --baseline old.json")["baseline"]
    assert sorted("direct attack" in claim["subject"] for claim in claims) == [False, True]


@pytest.mark.slow
def test_the_estimate_counts_stored_perturbations_that_a_new_release_has_not_met(ask, monkeypatch):
    monkeypatch.setattr("saecli.workflows.audit.estimate.seconds_of", lambda run: 80)
    flags = "--target bicycle --eps 1 --steps 100 --max-asr 1"
    ask(flags, expect=None)
    assert "claim takes under a minute" in ask(flags, expect=None)["err"]
    toy.model("models/v11.onnx", bias=0.001)
    assert "hours, or longer near a limit" in ask(flags, expect=None)["err"]
