import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import saecli
from cil_export.catalogue import METHODS
from cil_export.checkpoints import Checkpoints
from cil_export.common.files import exclusive
from saecli import InputError, Message, find_models, load_images
from saecli.data.loading import subset_wnids
from tests.support import toy
from tests.support.exporting import export_quickly
from tests.support.sequences import train

SMALL = "--backbone resnet8 --image-size 16 --epochs 1 --device cpu"


class Killed(Exception):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        *({"method": name} for name in METHODS),
        {"defense": "adversarial"},
        {"defense": "smoothing"},
        {"preset": "paper"},
    ],
    ids=str,
)
def test_killed_after_every_epoch_it_ends_with_the_same_bytes(settings, monkeypatch):
    whole = train("whole", stop_after=2, **settings)
    save_epoch, kills = Checkpoints.save_epoch, []

    def save_and_die(*arguments):
        save_epoch(*arguments)
        kills.append(True)
        raise Killed

    monkeypatch.setattr(Checkpoints, "save_epoch", save_and_die)
    while Checkpoints(Path("broken")).finished() < 2:
        with contextlib.suppress(Killed):
            train("broken", stop_after=2, **settings)
    epochs = {"bic": 6, "podnet": 6, "foster": 6, "simplecil": 2}
    assert len(kills) == epochs.get(settings.get("method"), 4)
    assert Checkpoints(Path("broken")).path(1).read_bytes() == whole.path(1).read_bytes()


def test_other_settings_never_overwrite_a_run():
    before = train("run", stop_after=1).path(0).read_bytes()
    with pytest.raises(InputError, match="method icarl, not wa; seed 1, not 2"):
        train("run", method="wa", seed=2)
    assert train("run").path(0).read_bytes() == before


def test_two_processes_cant_train_into_one_folder():
    with exclusive(Path("run")), pytest.raises(InputError, match="Another process"):
        train("run")


@pytest.mark.slow
def test_a_shared_first_task_is_the_one_that_would_be_trained():
    def reuses(folder, **settings):
        events = []
        train(folder, first_tasks=Path("first"), stop_after=2, listener=events.append, **settings)
        return any(isinstance(event, Message) and "reused" in event.text for event in events)

    assert not reuses("a", method="icarl")
    assert reuses("b", method="der")
    alone = train("alone", method="der", stop_after=2)
    assert Checkpoints(Path("b")).path(1).read_bytes() == alone.path(1).read_bytes()
    others = [{"method": "podnet"}, {"seed": 2}, {"defense": "smoothing"}, {"defense": "denoise"}]
    assert not any(reuses(f"c{n}", **settings) for n, settings in enumerate(others))


@pytest.mark.parametrize("method", ["bic", "podnet", "foster"])
def test_own_folders_with_uneven_and_tiny_classes(cli, method):
    images = toy.images(9)
    sizes = np.array([9, 1, 2, 9, 3, 1])
    toy.write_folders(images.select(np.arange(54) // 6 < sizes[images.labels]), "own")
    Path("order.txt").write_text("Road\nbicycle\npalm tree\napple\ncloud\nsnake\n")
    split = "--initial-classes 3 --increment 2 --class-order order.txt --memory-size 12 --head nme"
    outcome = cli(f"train-cil --dataset own --method {method} {split} {SMALL}")
    plan = Checkpoints(Path("sae-run/checkpoints")).plan()
    assert plan.class_names[:3] == ("road", "bicycle", "palm_tree")
    assert plan.task_sizes == (3, 2, 1)
    assert "preset quick on cpu" in outcome.err and "Average incremental accuracy" in outcome.out


@pytest.mark.slow
def test_export_skips_what_is_done_and_spares_foreign_files(cli):
    toy.write_folders(toy.images(5), "data")
    cli(f"train-cil --dataset data --tasks 2 --stop-after 1 {SMALL}")
    assert "export first" in cli("attack --target road", expect=2).err
    assert "Only 1 of" in cli("export").err
    first = Path("sae-run/models/model_1.onnx")
    graph, written = onnx.load(first).graph, first.stat().st_mtime_ns
    assert [value.name for value in (*graph.input, *graph.output)] == ["images", "logits"]
    assert b"site-packages" not in first.read_bytes()

    cli(f"train-cil --tasks 2 {SMALL}")
    foreign = toy.model("sae-run/models/model_2.onnx").read_bytes()
    assert "won't be replaced" in cli("export", expect=2).err
    assert Path("sae-run/models/model_2.onnx").read_bytes() == foreign
    assert first.stat().st_mtime_ns == written

    Path("sae-run/checkpoints/task_2.safetensors").unlink()
    assert "2 models for 1 trained" in cli("evaluate", expect=2).err
    shutil.rmtree("sae-run/checkpoints")
    assert "another run's models" in cli(f"train-cil --tasks 2 {SMALL}", expect=2).err


@pytest.mark.slow
def test_the_plan_and_the_finished_tasks_are_all_that_export_needs(cli, monkeypatch):
    export_quickly(monkeypatch)
    trained = train("elsewhere", method="replay", stop_after=1)
    Path("published/checkpoints").mkdir(parents=True)
    for file in (trained.plan_path, trained.path(0)):
        shutil.copy(file, "published/checkpoints")
    assert "Only 1 of the run's 3 tasks" in cli("export --run published").err
    (model,) = find_models("published/models")
    first = trained.load_task(0)
    (logits,) = onnxruntime.InferenceSession(model.path).run(None, {"images": first.sample.numpy()})
    np.testing.assert_allclose(logits, first.predictor()(first.sample).logits, atol=1e-4)


def test_a_built_in_methods_plan_is_written_as_the_first_release_wrote_it():
    stored = Path(__file__).parent / "stored/format-1-with-checksums/checkpoints/plan.json"
    written = train("run", stop_after=1).plan_path
    assert json.loads(written.read_text()).keys() == json.loads(stored.read_text()).keys()


def test_forgetting_is_the_mean_fall_from_each_tasks_best_accuracy():
    run, test = train("run", method="finetune", epochs=6), toy.images(4, seed=1)
    images = torch.from_numpy(toy.pixels_of(test)).permute(0, 3, 1, 2) / 255
    answers = [run.load_task(n).predictor()(images).logits.argmax(1).numpy() for n in range(3)]
    a = [
        [np.mean((x == test.labels)[test.labels // 2 == task]) for task in (0, 1)] for x in answers
    ]
    first, second = max(a[0][0], a[1][0], a[2][0]) - a[2][0], max(a[1][1], a[2][1]) - a[2][1]
    assert first > 0 and run.forgetting(3) == pytest.approx((first + second) / 2)
    assert run.forgetting(2) == pytest.approx(max(a[0][0] - a[1][0], 0))
    assert run.forgetting(1) is None


def test_checkpoints_without_accuracies_by_task_give_no_forgetting():
    shutil.copytree(Path(__file__).parent / "stored/format-1/checkpoints", "run")
    assert train("run", stop_after=2, epochs=8).forgetting(2) is None


@pytest.mark.slow
def test_a_one_split_set_is_never_tested_on_its_training_images(cli, monkeypatch):
    export_quickly(monkeypatch)
    toy.write_folders(toy.images(10), "data")
    cli(f"train-cil --dataset data --tasks 1 {SMALL}")
    cli("export")
    toy.delta().save("sae-run/perturbations/d.safetensors")
    assert "own data" in cli("attack --target road --pood data", expect=2).err
    shutil.copytree("data", "moved")
    others = (saecli.load_images("data", hold_out=True).labels != 1).sum()  # than the target's
    assert others < 15 and f"on {others} images" in cli("evaluate --dataset moved").out
    Path("data/road/0002.png").unlink()
    assert "changed since training" in cli("evaluate", expect=2).err


def test_untested_classes_are_named_and_an_unwritable_cache_is_no_obstacle(cli):
    toy.write_folders(toy.images(2), "data/train")
    toy.write_folders(toy.images(1, names=[*toy.NAMES[:5], "apples"]), "data/test")
    Path("cache").touch()
    assert "no test images of apple," in cli(f"train-cil --dataset data --tasks 1 {SMALL}").err


@pytest.mark.slow
def test_imagenet_folder_end_to_end(cli):
    ours, others = subset_wnids("imagenet100")[:3], subset_wnids("imagenet900")[:2]
    rng = np.random.RandomState(0)
    for split, count in (("train", 2), ("val", 1)):
        for wnid in ours + others:
            (folder := Path("imagenet", split, wnid)).mkdir(parents=True)
            for n in range(count):
                blotches = Image.fromarray(rng.randint(0, 256, (4, 4, 3), np.uint8))
                blotches.resize((300, 240 + 90 * n)).save(folder / f"{wnid}_{n}.JPEG")
    pood = load_images("imagenet900:imagenet", "train")
    assert set(pood.class_names) == set(others)

    cli("train-cil --dataset imagenet100:imagenet --backbone resnet18 --tasks 2 --epochs 1")
    cli("export")
    cli("attack --clip none --steps 2 --batch-size 2 --no-filter --target", "wardrobe")
    assert "clip" not in Path("sae-run/run.json").read_text()
    outcome = cli("evaluate")
    assert "wardrobe at ε 32/255" in outcome.out and "model_2.onnx" in outcome.out
    (delta,) = Path("sae-run/perturbations").glob("*.safetensors")
    described = cli("inspect", delta).out
    assert "3×224×224" in described and "imagenet900:" in described


def test_the_estimate_comes_before_the_images_are_decoded(monkeypatch):
    said = []

    def decode(self):
        raise Killed

    monkeypatch.setattr("cil_export.batches.Batches.resident", property(decode))
    with pytest.raises(Killed):
        train("run", listener=said.append)
    assert "minute" in said[-1].text
