"""The evaluator against generators written by hand, honest and not."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from saecli import load_perturbation
from tests.support import toy

FOREIGN = "--target bicycle --eps 6"


def write_generator(offset, batch="N"):
    Path("g.onnx").write_bytes(toy.generator(offset, batch))


def asrs(result):
    return [model["asr"] for model in result["models"]]


@pytest.mark.parametrize("batch", ["N", 1])
def test_a_generator_that_overspends_is_cut_back_to_the_budget(measure, batch):
    toy.delta(6, eps=6).save("d.safetensors")
    write_generator(toy.delta(6, eps=6).delta * 255 * 10, batch)
    honest, greedy = measure(delta="d.safetensors"), measure(FOREIGN, delta="g.onnx")
    assert 0 < greedy["sasr"] < 1 and asrs(greedy) == asrs(honest)
    assert greedy["largest_change"] == 6 and "up to 60 levels" in greedy["warnings"][0]
    assert greedy["per_image"] and not honest["per_image"]


def test_every_report_marks_a_per_image_attack(cli, audit):
    cli("attack --model models --pood pood --target bicycle --method mifgsm --out m.safetensors")
    Path("models/v1.onnx").unlink()  # the file holds its surrogate
    reports = "--html r.html --markdown r.md --junit r.xml --json r.json"
    out = cli(f"evaluate models --dataset images --delta m.safetensors {reports}").out
    texts = [out, *(Path(f"r.{kind}").read_text() for kind in ("html", "md", "xml"))]
    assert all("MI-FGSM (per-image)" in text for text in texts)
    assert "per-image" in cli("report r.json").out
    assert "iterative" in cli("inspect m.safetensors").out


def test_a_generator_that_does_nothing_never_passes(measure):
    write_generator(0)
    result = measure(f"{FOREIGN} --max-asr 0.9 --allow-weak-attack", delta="g.onnx", expect=3)
    assert result["largest_change"] == 0


def test_a_saved_generator_needs_no_flags_and_keeps_its_budget(cli, measure):
    write_generator(5)
    load_perturbation("g.onnx", target="bicycle", eps=6).save("ours.onnx")
    assert measure(delta="ours.onnx")["eps"] == 6
    assert "made for ε 6" in measure("--eps 4", delta="ours.onnx", expect=2)
    assert "bicycle" in cli("inspect ours.onnx").out
    cli("apply images/road/0002.png --delta ours.onnx --out written")
    clean, written = (
        np.array(Image.open(f"{d}/0002.png"), int) for d in ("images/road", "written")
    )
    assert np.array_equal(written, (clean + 5).clip(0, 255))


def test_files_of_format_1_still_open():
    stored, clean = (
        Path(__file__).parent / "stored/per-image-format-1",
        toy.pixels_of(toy.images(2)),
    )
    generator = load_perturbation(stored / "generator.onnx")
    assert (generator.target, generator.eps, generator.size) == ("bicycle", 6, (16, 16))
    assert np.array_equal(generator.apply(clean), (clean.astype(int) + 5).clip(0, 255))
    attacked = load_perturbation(stored / "mifgsm.safetensors").apply(clean)
    assert (toy.nearest(attacked, 2) == toy.TARGET).all()


def test_what_is_no_generator_is_refused(measure):
    write_generator(np.nan)
    assert "NaN" in measure(FOREIGN, delta="g.onnx", expect=2)
    assert "no generator" in measure(FOREIGN, delta="models/v1.onnx", expect=2)
    assert "--target and --eps" in measure(delta="g.onnx", expect=2)
    Path("g.onnx").write_bytes(Path("g.onnx").read_bytes()[:40])
    assert "can't be read" in measure(FOREIGN, delta="g.onnx", expect=2)
