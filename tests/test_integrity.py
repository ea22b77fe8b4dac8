"""Nothing stale, damaged, miscounted or oversized gives a wrong result."""

import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import saecli
from cil_export.common.files import write_atomically
from cil_export.export import export_sequence
from cil_export.planning import data_digest
from saecli import InputError, load_images, load_perturbation
from saecli.common.outputs import file_name, folder_names
from saecli.workflows.run_folder import RunFolder, images_to_test
from tests.support import toy
from tests.support.grids import write_grid
from tests.support.sequences import SMALL, same, train


def write_bitmaps(folder, inverted=()):
    for index, (pixels, label) in enumerate(
        zip(toy.pixels_of(images := toy.images(60)), images.labels, strict=True)
    ):
        (path := Path(folder, toy.NAMES[label], f"{index:03d}.bmp")).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(255 - pixels if index in inverted else pixels).save(path)


def replace_one_keeping_size_and_time(folder):
    path = sorted(Path(folder, "road").iterdir())[2]
    before, content = path.stat(), bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_fingerprint_follows_content_and_not_place(monkeypatch):
    monkeypatch.setattr("cil_export.common.files._SETTLED_SECONDS", 0)
    write_bitmaps("set")
    before = load_images("set").fingerprint
    assert load_images(shutil.copytree("set", "moved")).fingerprint == before
    with monkeypatch.context() as patch:  # known files aren't read again
        patch.setattr("saecli.data.file_tree.file_digest", pytest.fail)
        assert load_images("set").fingerprint == before
    zipped = load_images(shutil.make_archive("a", "zip", "set")).fingerprint
    replace_one_keeping_size_and_time("set")
    assert load_images("set").fingerprint != before
    assert load_images(shutil.make_archive("b", "zip", "set")).fingerprint != zipped


@pytest.mark.slow
def test_a_run_of_the_first_release_resumes_and_then_notices_other_content():
    write_bitmaps("set")
    settings = saecli.TrainSettings(**SMALL | {"epochs": 1})
    fifth = "df6c4fd71684e0a0db9ced4fdaafba8d377a68f3248a04462ef96ee44c5c1666"  # as 0.2.3 drew it
    RunFolder(Path("sae-run")).remember(held_out=fifth)
    saecli.train_cil("set", settings, stop_after=1)
    fifths = [load_images("set", split, hold_out=fifth) for split in ("train", "test")]
    for file, old in (
        (
            Path("sae-run/checkpoints/plan.json"),
            {"data": data_digest(fifths[0], fifths[0].size_fingerprint)},
        ),
        (Path("sae-run/run.json"), {"held_out": fifths[1].size_fingerprint}),
    ):
        file.write_text(json.dumps(json.loads(file.read_text()) | old))
    assert len(images_to_test("set", RunFolder(Path("sae-run")).remembered(), print)) == 72
    assert len(saecli.train_cil("set", settings, stop_after=2).accuracies) == 2
    write_bitmaps("set", inverted=range(0, 360, 7))
    with pytest.raises(InputError, match="other data"):
        saecli.train_cil("set", settings)


@pytest.mark.slow
def test_a_sweep_measures_changed_images_again(cli, audit):
    shutil.rmtree("images")
    write_bitmaps("images")
    write_grid('targets = "bicycle"')
    cli("sweep grid.toml")
    assert "1 finished" in cli("sweep grid.toml").err
    replace_one_keeping_size_and_time("images")
    assert "0 finished" in cli("sweep grid.toml").err


@pytest.mark.slow
def test_each_input_of_an_attack_changes_its_key():
    def key(model=None, pood=None, labels=toy.NAMES, io=None, **settings):
        spec = saecli.find_models(toy.model("m.onnx", 4, **model or {}), labels=labels, io=io)[0]
        given = {"target": "bicycle", "method": "sae-plus", "clip": "none", "steps": 1} | settings
        return saecli.attack(spec, pood or toy.pood(), saecli.AttackSettings(**given)).facts.key

    changes = [
        *({"seed": 1}, {"eps": 8}, {"steps": 2}, {"batch_size": 4}, {"augment": False}),
        *({"colour_weight": 2}, {"defense": "jpeg"}, {"target": "road"}, {"pood_images": 9}),
        {"preset": "paper"},
        {"model": {"bias": 1}},
        {"pood": toy.pood().select(np.arange(47))},
        {"labels": ("bicycle", "palm_tree", *toy.NAMES[2:])},
        {"labels": (*toy.NAMES, "violin")},
        {"io": saecli.ModelIO(bgr=True)},
        {"io": saecli.ModelIO(crop=0.8)},
    ]
    assert len({key(), *(key(**change) for change in changes)}) == 1 + len(changes)
    assert key() == key(micro_batch=3) == key(labels=(*toy.NAMES, "otter"))


def damage(path):
    content = bytearray(Path(path).read_bytes())
    content[-30] ^= 1
    Path(path).write_bytes(content)


@pytest.mark.slow
def test_damage_is_an_error_unless_it_is_only_cached():
    first = train("a", stop_after=1, first_tasks=Path("shared"))
    damage(*Path("shared").glob("*.safetensors"))
    again = train("b", stop_after=1, first_tasks=Path("shared"))
    assert same(first.load_task(0).method, again.load_task(0).method)

    (path,) = export_sequence(Path("a"), Path("models"))
    whole, model = path.read_bytes(), onnx.load(path)
    largest = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    largest.raw_data = bytes(len(largest.raw_data))
    onnx.save(model, path)
    warnings = saecli.evaluate(saecli.find_models(path), toy.images(), toy.delta()).warnings
    assert any("differ from those that saecli exported" in text for text in warnings)
    assert export_sequence(Path("a"), Path("models"))[0].read_bytes() == whole

    damage(first.path(0))
    with pytest.raises(InputError, match="damaged"):
        export_sequence(Path("a"), Path("models"))
    toy.delta().save("d.safetensors")
    damage("d.safetensors")
    with pytest.raises(InputError, match="damaged"):
        load_perturbation("d.safetensors")


def test_a_killed_writers_file_is_cleared_and_a_living_ones_is_not():
    ended = subprocess.Popen([sys.executable, "-c", ""])
    ended.wait()
    Path("out").mkdir()
    dead, alive = (Path("out", f".a.json.{pid}.partial") for pid in (ended.pid, os.getppid()))
    elsewhere = Path("out", f".a.json.00000000-{ended.pid}.partial")
    for path in (dead, alive, elsewhere):
        path.touch()
    write_atomically(Path("out/b.json").resolve(), "")
    assert [path.exists() for path in (dead, alive, elsewhere)] == [False, True, True]


def test_links_count_no_image_twice(audit):
    for name, place in (("self", "."), ("up", ".."), ("far", "../.."), ("again.png", "0002.png")):
        Path("images/road", name).symlink_to(place)
    assert len(load_images("images")) == 120
    Path("images/road/other").symlink_to("../snake")
    with pytest.raises(InputError, match="one image of two classes"):
        load_images("images")


def test_a_link_to_a_lost_folder_is_never_skipped(audit):
    Path("images/road/more").symlink_to("/unmounted/road")
    with pytest.raises(InputError, match="folder that is gone"):
        load_images("images")


def test_any_name_can_become_a_file():
    for name in (*folder_names(["caf\udce9", "猫" * 99]), f"{file_name('猫' * 99)}.png"):
        Path(name).touch()
    assert len([*Path().iterdir()]) == 3


def test_weights_that_are_cut_short_are_named(measure):
    toy.model("models/v10.onnx", external=True)
    (weights,) = (
        path for path in Path("models").iterdir() if path.suffix not in (".onnx", ".txt", ".json")
    )
    weights.write_bytes(weights.read_bytes()[:-8])
    assert "cut short" in measure(expect=2)


def test_an_unreadable_folder_is_never_skipped(audit, monkeypatch):
    scan = os.scandir

    def deny(path):  # root may read anything, so the permission itself would prove nothing
        if Path(path).name == "snake":
            raise PermissionError(13, "Permission denied", str(path))
        return scan(path)

    monkeypatch.setattr(os, "scandir", deny)
    with pytest.raises(InputError, match=r"images/snake.*Permission denied"):
        load_images("images")


def test_apply_keeps_every_class_apart(cli, audit):
    names = ("C++", "C#", "कि", "की", "a?b", "a*b")
    toy.write_folders(toy.images(1, names=names), "odd")
    cli("apply odd --delta delta.safetensors --out out")
    assert len(found := {path.name for path in Path("out").iterdir()}) == 6 and found > {*names[:4]}


def vast_array():
    np.lib.format.write_array_header_1_0(
        file := io.BytesIO(),
        {"descr": "|u1", "fortran_order": False, "shape": (10**6, 999, 999, 3)},
    )
    return file.getvalue()


def test_a_declared_size_is_checked_before_it_is_allocated(cli, measure, monkeypatch):
    Path("d.npy").write_bytes(vast_array())
    assert "beyond the limit" in measure("--target bicycle --eps 32", delta="d.npy", expect=2)
    with zipfile.ZipFile("set.npz", "w") as archive:
        archive.writestr("images.npy", vast_array())
    assert "beyond the limit" in measure("--dataset set.npz", expect=2)
    with Path("images/road/0002.png").open("ab") as file:
        file.truncate(6 * 2**30)  # sparse
    assert "256 MiB, the limit" in measure(expect=2)
    Image.new("1", (12_000, 12_000)).save("images/road/0002.png")
    with pytest.warns(Image.DecompressionBombWarning):
        assert "pixels, the limit" in measure(expect=2)
    with zipfile.ZipFile("set.zip", "w") as archive:
        archive.writestr("road/a.png", "")
        archive.infolist()[0].file_size = 5 * 2**30
    assert "256 MiB, the limit" in measure("--dataset set.zip", expect=2)


@pytest.mark.parametrize(
    "command",
    [
        "attack --model models --target bicycle --steps",
        "attack --model models --target bicycle --batch-size",
        "evaluate models --smoothing-draws",
        "train-cil --dataset images --epochs",
        "train-cil --dataset images --tasks",
    ],
)
def test_a_vast_count_is_refused(cli, audit, command):
    assert command.split()[-1] in cli(command, 10**10, expect=2).err
