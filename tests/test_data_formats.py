import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pillow_heif
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from cil_export.common.images import Geometry
from saecli import ImageSet, InputError, load_images
from saecli.workflows.apply import to_png
from tests.support import toy

NAMES = ("apple", "train", "whale")
PIXELS = np.random.RandomState(0).randint(0, 256, (6, 32, 32, 3)).astype(np.uint8)
LABELS = [2, 0, 1, 1, 0, 2]
EXPECTED = ImageSet.from_arrays(PIXELS, LABELS, NAMES)


def content(images):
    names = [images.class_names[label] for label in images.labels]
    return sorted(zip(names, map(np.ndarray.tobytes, toy.pixels_of(images)), strict=True))


def folders():
    toy.write_folders(EXPECTED, "data")
    for stray in ("data/.DS_Store", "data/apple/._0001.png", "data/apple/Thumbs.db", "data/a.txt"):
        Path(stray).write_bytes(b"stray")
    Path("data/whale/0000.png").rename("data/whale/0000.PNG")
    return "data"


def split_folders():
    toy.write_folders(EXPECTED, "data/Val")
    toy.write_folders(EXPECTED.select([0]), "data/train")
    return "data"


def worded_splits():
    toy.write_folders(EXPECTED, "data/seg_test/seg_test")
    toy.write_folders(EXPECTED.select([0]), "data/seg_train/seg_train")
    toy.write_folders(EXPECTED.select([1]), "data/seg_pred")
    Path("data/metadata.parquet").touch()
    return "data"


def zipped():
    return shutil.make_archive("packed", "zip", ".", split_folders())


def parquet(path="data/test-00000-of-00001.parquet"):
    table = pa.table(
        {
            "img": [{"bytes": to_png(image), "path": None} for image in PIXELS],
            "coarse_label": [0] * 6,
            "fine_label": LABELS,
        }
    )
    described = {"info": {"features": {"fine_label": {"names": NAMES}}}}
    Path("data").mkdir(exist_ok=True)
    table = table.replace_schema_metadata({"huggingface": json.dumps(described)})
    pq.write_table(table, path, row_group_size=2)
    return "data"


def cifar100():
    (folder := Path("cifar-100-python")).mkdir()
    batch = {b"data": PIXELS.transpose(0, 3, 1, 2).reshape(6, -1), b"fine_labels": LABELS}
    meta = {b"fine_label_names": [name.encode() for name in NAMES]}
    for name, value in {"meta": meta, "test": batch, "train": batch}.items():
        (folder / name).write_bytes(pickle.dumps(value, protocol=2))
    return folder


def cifar10():
    (folder := Path("cifar-10-batches-py")).mkdir()
    batch = {"data": PIXELS.transpose(0, 3, 1, 2).reshape(6, -1), "labels": LABELS}
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list(NAMES)}))
    (folder / "test_batch").write_bytes(pickle.dumps(batch))
    return folder


def packed_cifar():
    return shutil.make_archive("cifar", "gztar", ".", cifar100())


@pytest.mark.parametrize(
    "write",
    [folders, split_folders, worded_splits, zipped, parquet, cifar100, cifar10, packed_cifar],
)
def test_every_format_gives_the_same_images(write):
    assert content(load_images(write())) == content(EXPECTED)


def test_tiny_imagenet_layout():
    for name in ("train/n01/images/a", "val/images/v0", "val/images/v1", "test/images/t"):
        (path := Path(f"tiny/{name}.JPEG".replace("n01", "n02206856"))).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.new("L", (64, 64)).save(path)
    Path("tiny/words.txt").write_text("n02206856\tbee\nn04146614\tschool bus\n")
    rows = "v0.JPEG\tn04146614\t0\t0\t9\t9\r\nv1.JPEG\tn02206856\t0\t0\t9\t9\r\n"
    Path("tiny/val/val_annotations.txt").write_text(rows)
    assert load_images("tiny", "train").class_names == ("n02206856 bee",)
    test = load_images("tiny", "test")
    assert [test.class_names[n] for n in test.labels] == ["n04146614 school bus", "n02206856 bee"]


def test_a_cifar_pickle_cant_run_code():
    class Payload:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    (cifar100() / "test").write_bytes(pickle.dumps({b"data": Payload()}))
    with pytest.raises(InputError, match="asks to run"):
        load_images("cifar-100-python")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("mode", "value", "suffix", "rgb"),
    [
        ("L", 90, "png", (90, 90, 90)),
        ("I;16", 90 * 257, "png", (90, 90, 90)),
        ("RGBA", (10, 200, 30, 255), "png", (10, 200, 30)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
    ],
)
def test_colour_modes(mode, value, suffix, rgb):
    Image.new(mode, (8, 8), value).save(f"image.{suffix}")
    np.testing.assert_allclose(toy.pixels_of(load_images(f"image.{suffix}"))[0, 4, 4], rgb, atol=2)


def test_a_heic_photo_is_read_and_turned_once():
    photo, exif = np.zeros((32, 64, 3), np.uint8), Image.Exif()
    photo[:16], exif[0x0112] = (200, 40, 90), 6
    written = pillow_heif.from_pillow(Image.fromarray(photo))
    written.save("IMG_1.HEIC", exif=exif.tobytes(), quality=-1, chroma=444)
    np.testing.assert_allclose(load_images("IMG_1.HEIC").open(0), np.rot90(photo, -1), atol=3)


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise to view
    Image.fromarray(PIXELS[0]).save("image.png", exif=exif)
    assert np.array_equal(toy.pixels_of(load_images("image.png"))[0], np.rot90(PIXELS[0], -1))


def test_photographs_are_fitted_as_torchvision_does():
    from torchvision import transforms

    photo = Image.open(io.BytesIO(to_png(PIXELS[0]))).resize((500, 375))
    theirs = transforms.CenterCrop(224)(transforms.Resize(256)(photo))
    assert np.array_equal(Geometry().fit(photo, (224, 224)), theirs)


def test_missing_shards_are_refused():
    with pytest.raises(InputError, match="promise 3"):
        load_images(parquet("data/test-00001-of-00003.parquet"))
    assert len(load_images("data/test-00001-of-00003.parquet")) == 6


@pytest.mark.parametrize(
    "names", [("learn", "val", "test"), ("train", "holdout"), ("train", "test", "test_b")]
)
def test_a_folder_that_may_be_a_split_is_not_ignored(names):
    for name in names:
        toy.write_folders(EXPECTED, f"data/{name}")
    with pytest.raises(InputError, match="isn't clear which split"):
        load_images("data", "train")


def test_pixels_without_a_range_are_refused():
    Image.new("F", (8, 8), 0.5).save("image.tif")
    with pytest.raises(InputError, match="no fixed range"):
        load_images("image.tif").open(0)


def test_a_single_split_holds_out_a_fifth_that_training_never_sees():
    toy.write_folders(toy.images(10), "data")
    train, test = (load_images("data", split, hold_out=True) for split in ("train", "test"))
    assert np.bincount(test.labels, minlength=6).all() and 8 <= len(test) <= 16
    assert sorted([*train.rows, *test.rows]) == list(range(60))


def test_no_training_image_becomes_a_test_image_as_the_set_grows():
    def side(split):
        images = load_images("data", split, hold_out=True)
        return {pixels.tobytes() for pixels in toy.pixels_of(images)}

    toy.write_folders(toy.images(8, names=toy.NAMES[1:4]), "data")
    trained, tested = side("train"), side("test")
    toy.write_folders(toy.images(30, seed=1, names=["aardvark"]), "data")
    assert trained < side("train") and tested < side("test")
    for number, pixels in enumerate(toy.pixels_of(toy.images(5, seed=2))):
        Path(f"data/road/0-new-{number}.png").write_bytes(to_png(pixels))
    assert trained < side("train")


def test_a_sample_is_seeded_and_spans_the_classes():
    images = toy.images(10)
    assert np.bincount(images.sample(12, 0).labels).tolist() == [2] * 6
    assert images.sample(12, 0).rows.tolist() == images.sample(12, 0).rows.tolist()
    assert images.sample(12, 0).rows.tolist() != images.sample(12, 1).rows.tolist()


@pytest.mark.parametrize("source", ["data", "data.npz"])
def test_test_images_without_labels_are_no_test_split(source):
    labelled = toy.images(5)
    toy.write_folders(labelled, "data/train")
    Path("data/test").mkdir()
    Path("data/test/1.png").write_bytes(to_png(PIXELS[0]))
    np.savez("data.npz", x_train=toy.pixels_of(labelled), y_train=labelled.labels, x_test=PIXELS)

    said = []
    assert len(load_images(source, listener=said.append)) == 30
    assert said[-1].warning and "training images are used" in said[-1].text
    train, test = (load_images(source, split, hold_out=True) for split in ("train", "test"))
    assert 6 <= len(test) < 12 and sorted([*train.rows, *test.rows]) == list(range(30))
