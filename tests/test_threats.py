"""Each question that a team can ask, checked against the toy world's own arithmetic."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import saecli
from cil_export.common.images import Geometry
from saecli import load_perturbation
from saecli.models.pipeline import View
from saecli.perturbations.per_image import PerImageAttack
from tests.support import toy

AUDIT = "audit models --dataset images --pood pood --clip none --steps 20 --json a.json"
ATTACK = "attack --model models --pood pood --clip none --steps 20 --out d.safetensors"

pytestmark = pytest.mark.usefixtures("audit")


@pytest.fixture
def ask(ask):
    return lambda flags, expect=0: ask(f"--steps 20 {flags}", expect)


@pytest.fixture
def examples():
    toy.write_folders(toy.images(10, seed=7), "examples")


def asr_of(attacked, images, classes, target=toy.TARGET):
    return np.mean(toy.nearest(attacked, classes)[images.labels != target] == target)


def test_evasion_is_the_share_of_all_protected_images_that_get_no_protected_class(ask, examples):
    flags = "--protect bicycle --protect road --informed examples --eps 12 --max-direct-evasion 0.1"
    found, images = ask(flags, expect=1), toy.images()
    assert {q["threat"]["goal"]["kind"] for q in found["questions"]} == {"evasion"}
    (direct,), pixels = found["direct"], toy.pixels_of(images)[np.isin(images.labels, [1, 2])]
    attacked = load_perturbation(direct["perturbation"]).apply(pixels)
    caught, still = (np.isin(toy.nearest(own, 6), [1, 2]) for own in (pixels, attacked))
    assert direct["sasr"] == pytest.approx(1 - (still & caught).mean()) and direct["sasr"] > 0.2
    assert direct["attack"]["pood"] == direct["attack"]["pood"] | {
        "source": "examples",
        "images": 20,
    }
    assert "Evasion for bicycle, road on v10.onnx at ε 12/255" in found["out"]


@pytest.mark.slow
def test_without_a_training_split_the_attackers_examples_arent_scored(ask):
    (result,) = ask("--protect bicycle --eps 12")["results"]
    assert result["images"] == result["attack"]["pood"]["images"] == 10


def test_attack_and_evaluate_take_evasion_too(cli, measure, examples):
    cli(f"{ATTACK} --protect bicycle --informed examples")
    result = measure("--max-evasion 0.2", delta="d.safetensors", expect=1)
    assert result["images"] == 20 and result["threat"]["goal"]["kind"] == "evasion"
    assert "would judge nothing" in measure("--max-asr 0.2", delta="d.safetensors", expect=2)


@pytest.mark.slow
def test_a_patch_covers_its_share_anywhere_and_is_measured_as_applied(cli, measure):
    cli(f"{ATTACK} --target bicycle --patch 20%")
    patch, images = load_perturbation("d.safetensors"), toy.images()
    attacked = patch.apply(clean := toy.pixels_of(images))
    changed = (attacked != clean).any(3)
    assert 0.2 < changed.mean() < 0.3  # its blurred edge counts here too
    assert len({own.tobytes() for own in changed}) > 100
    result = measure(delta="d.safetensors")
    assert result["models"][-1]["asr"] == pytest.approx(asr_of(attacked, images, 6))
    cli("apply images/road --delta d.safetensors --out stuck")
    written = np.array(Image.open("stuck/0002.png"))
    assert np.array_equal(written, attacked[2])


def test_apgd_reaches_the_optimum_of_a_two_class_linear_model(cli):
    flags = "--labels models/labels.txt --dataset images --json a.json"
    cli(f"audit models/v1.onnx {flags} --per-image --target bicycle --eps 2 --steps 20")
    (direct,), images = json.loads(Path("a.json").read_text())["direct"], toy.images()
    best = (toy.pixels_of(images) + 2 * np.sign(toy.TEMPLATES[1] - toy.TEMPLATES[0])).clip(0, 255)
    assert 0.1 < direct["sasr"] == pytest.approx(asr_of(best, images, 2)) and direct["sasr"] < 0.9


def uploaded(photo):
    Image.fromarray(photo).resize((24, 24), Image.BILINEAR).save(
        file := io.BytesIO(), "JPEG", quality=60
    )
    return np.array(Image.open(file).resize((16, 16), Image.BILINEAR))


def test_the_upload_path_acts_on_the_whole_photo_with_delta_enlarged(cli, measure):
    small = toy.images()
    photos = toy.pixels_of(small).repeat(3, 1).repeat(3, 2)
    toy.write_folders(saecli.ImageSet.from_arrays(photos, small.labels, toy.NAMES), "photos")
    levels = toy.delta(14).levels.repeat(3, 0).repeat(3, 1)
    toy.delta(14).save("d.safetensors")
    flags = "--dataset photos --resize squash --upload resize=24,JPEG=60"
    result = measure(flags, delta="d.safetensors")
    received = np.stack([*map(uploaded, (photos + levels).clip(0, 255).astype(np.uint8))])
    assert 0.1 < result["models"][-1]["asr"] == pytest.approx(asr_of(received, small, 6))
    assert "wasn't adapted to the upload path" in " ".join(result["warnings"])


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_the_photo_that_an_attack_simulates_is_as_sharp_as_the_real_one(interpolation):
    geometry, given = Geometry("squash", 1, interpolation), []
    coarse = np.random.default_rng(0).integers(80, 176, (24, 24, 3), np.uint8)
    photo = np.array(Image.fromarray(coarse).resize((48, 48), Image.BICUBIC))
    attack = PerImageAttack(
        b"", (16, 16), "bicycle", 8, {"kind": "iterative", "geometry": geometry}
    )
    (sent,) = attack.apply_to_photos([photo], lambda pixels: given.append(pixels[0]) or pixels + 8)
    assert np.array_equal(sent, photo + 8)
    real, simulated = (
        np.array(geometry.fit(Image.fromarray(own), (16, 16)), float)
        for own in (photo, given[0].repeat(3, 0).repeat(3, 1))
    )
    assert np.abs(simulated - real).mean() < 0.5


@pytest.mark.slow
def test_an_attack_that_adapts_to_the_upload_path_does_better_through_it(cli, measure):
    rates = []
    for flags in ("", "--upload resize=8"):
        cli(f"{ATTACK} --method uap --target bicycle --eps 8 --steps 60 {flags}")
        rates.append(measure("--upload resize=8", delta="d.safetensors")["models"][0]["asr"])
    assert rates[1] > rates[0] + 0.05


@pytest.mark.slow
@pytest.mark.parametrize("goal", ["--target bicycle", "--protect bicycle --informed examples"])
@pytest.mark.parametrize("constraint", ["--eps 24", "--eps 24 --per-image", "--patch 30%"])
@pytest.mark.parametrize("channel", ["--defense median", "--upload jpeg=90"])
def test_either_goal_works_with_each_constraint_and_channel(
    ask, examples, goal, constraint, channel
):
    found = ask(f"{goal} {constraint} {channel} --steps 10")
    for result in (*found["results"], *found["direct"]):
        assert channel.split()[1] in result["threat"]["channel"].values()
    first = found["results"][0]["models"][0]
    assert first["asr"] > first["controls"]["noise"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--patch 5% --per-image", "can't be made per image"),
        ("--patch 5% --eps 8", "takes no --eps"),
        ("--patch 80%", "at most 45%"),
        ("--upload blur=3", "is no step"),
        ("--protect road --max-evasion 0.5", "would judge nothing"),
        ("--protect bicycle --max-asr 0.5", "would judge nothing"),
        ("--target bicycle --max-evasion 0.5", "needs a --protect"),
        ("--leaked v7.onnx", "must be one of the audited releases"),
    ],
)
def test_what_cant_be_asked_is_refused_at_once(cli, flags, cause):
    assert cause in " ".join(cli(f"{AUDIT} {flags}", expect=2).err.split())
    assert not Path("sae-audit/perturbations").exists()


@pytest.mark.slow
def test_a_leaked_release_stands_for_the_first(ask):
    (result,) = ask("--leaked v2.onnx --target road")["results"]
    assert [Path(model["path"]).name for model in result["models"]] == ["v2.onnx", "v10.onnx"]
    assert result["attack"]["surrogate_sha256"] == result["models"][0]["sha256"]


@pytest.mark.slow
def test_newer_classes_are_attacked_by_whoever_has_them(ask):
    found = ask("--target apple")
    assert not found["results"] and found["direct"][0]["target"] == "apple"
    found = ask("--max-direct-asr 0.1", expect=1)
    assert {claim["threat"]["goal"]["classes"][0] for claim in found["claims"]} == set(toy.NAMES)


@pytest.mark.slow
def test_the_breaking_budget_is_the_smallest_that_the_best_delta_needs(cli):
    flags = "--labels models/labels.txt --dataset images --pood pood --clip none --json a.json"
    cli(f"audit models/v1.onnx {flags} --target bicycle --eps search --steps 40")
    found, images = json.loads(Path("a.json").read_text()), toy.images()
    direction = np.sign(toy.TEMPLATES[1] - toy.TEMPLATES[0])
    best = min(
        eps
        for eps in range(1, 33)
        if asr_of((toy.pixels_of(images) + eps * direction).clip(0, 255), images, 2) >= 0.5
    )
    assert found["breaking_eps"] == {"inherited": best, "direct": best}
    assert found["results"][0]["eps"] == 32 and found["status"] is None
    page = Path("sae-audit/report.html").read_text()
    assert f"Breaking budget: ε {best} " in page
    assert "JPEG at quality 75, that attack reaches" in page


@pytest.mark.slow
def test_a_model_that_no_budget_breaks_has_null(ask):
    toy.model("models/v10.onnx", bias=-50.0 * (np.arange(6) == toy.TARGET))
    found = ask("--target bicycle --eps 4,search --judge last --steps 4")
    assert found["breaking_eps"] == {"inherited": None, "direct": None}


@pytest.mark.slow
def test_a_baseline_catches_a_release_that_is_easier_to_fool(ask):
    flags = "--target bicycle --eps 10,search --judge last --steps 100"
    ask(flags)
    Path("a.json").rename("old.json")
    assert ask(f"{flags} --baseline old.json")["status"] == "passed"
    toy.model("models/v11.onnx", bias=2.0 * (np.arange(6) == toy.TARGET))
    found = ask(f"{flags} --baseline old.json", expect=1)
    failed = " ".join(c["detail"] for c in found["baseline"] if c["status"] == "failed")
    assert (
        "on v11.onnx" in failed and "since v10.onnx" in failed and "breaking budget was" in failed
    )


@pytest.mark.slow
def test_a_baseline_of_other_questions_is_refused(ask, cli):
    ask("--target bicycle --steps 2")
    Path("a.json").rename("old.json")
    assert "asks none of that" in cli(f"{AUDIT} --eps 8 --baseline old.json", expect=2).err


@pytest.mark.parametrize(
    ("photo", "upload", "geometry", "window"),
    [
        ((32, 32), "resize=16", Geometry(), [(0, 32), (0, 32)]),
        ((600, 900), "resize=8", Geometry(), [(0, 600), (150, 750)]),
        ((640, 640), "jpeg=75", Geometry("squash"), [(0, 640), (0, 640)]),
        ((80, 160), "resize=20", Geometry(crop=0.8), [(8, 72), (48, 112)]),
    ],
)
def test_delta_covers_all_of_a_photo_that_the_model_sees(photo, upload, geometry, window):
    found = View(geometry, (32, 32), upload).window(photo)
    assert [(span.start, span.stop) for span in found] == window
