"""Data sets whose labels are in a table or an array."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from saecli import InputError, load_images
from tests.support import toy

IMAGES = toy.images(2)
PIXELS, NAMES = toy.pixels_of(IMAGES), [toy.NAMES[label] for label in IMAGES.labels]


def assert_whole(images):
    assert [images.class_names[label] for label in images.labels] == NAMES
    assert np.array_equal(toy.pixels_of(images), PIXELS)


@pytest.fixture
def flat():
    Path("set/images").mkdir(parents=True)
    for index, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(f"set/images/{index:02d}.png")


def rows(form):
    return "".join(form.format(n=n, name=name, upper=name.upper()) for n, name in enumerate(NAMES))


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("metadata.csv", "file_name,label\n" + rows("images/{n:02d}.png,{name}\n")),
        (
            "labels.CSV",
            "\ufeffOur photos;;\r\nClass;Width;File\r\n" + rows("{name};16;{n:02d}.PNG\r\n;;\r\n"),
        ),
        ("padded.csv", rows("{n:02d}.png,{name}\n").replace("\n", "\0\n", 1)),
        ("list.tsv", rows("images\\{n:02d}.png\t{name}\n")),
        ("ids.csv", "id,breed\n" + rows("{n:02d},{name}\n") + rows("{n:02d},{name}\n")),
        ("metadata.jsonl", rows('{{"file_name": "images/{n:02d}.png", "label": "{name}"}}\n')),
    ],
)
def test_a_table_labels_a_flat_folder(flat, file, text):
    Path("set", file).write_bytes(text.encode())
    assert_whole(load_images("set"))
    assert_whole(load_images(f"set/{file}"))


@pytest.mark.parametrize(
    ("titles", "train", "test"),
    [
        ("split", "train", "test"),
        ("dataset,split", "ours,train", "ours,dev"),
        ("stage", "Training", "Validation"),
        ("is_valid", "False", "True"),
    ],
)
def test_a_split_column_keeps_training_images_out(flat, titles, train, test):
    text = rows("{n:02d}.png,{name},?\n").replace("?", test, 4).replace("?", train)
    Path("set/all.csv").write_text(f"file,label,{titles}\n{text}")
    assert (len(load_images("set")), len(load_images("set", "train"))) == (4, 8)


def test_a_row_index_is_not_taken_for_the_file(flat):
    for image in Path("set/images").iterdir():
        image.rename(image.with_stem(str(int(image.stem))))
    order = np.random.RandomState(0).permutation(len(NAMES))
    text = "".join(f"{row},{n},{NAMES[n]}\n" for row, n in enumerate(order))
    Path("set/all.csv").write_text(f",id,label\n{text}")
    images = load_images("set")
    assert {
        images.name(n).removeprefix("images/"): images.class_names[images.labels[n]]
        for n in range(12)
    } == {str(n): name for n, name in enumerate(NAMES)}
    Path("set/all.csv").write_text(text)
    with pytest.raises(InputError, match="which column names the images"):
        load_images("set")


def test_a_missing_test_image_is_not_replaced_by_a_training_image(flat):
    Path("set/images").rename("set/train")
    Path("set/test.csv").write_text(rows("test/{n:02d}.png,{name}\n"))
    with pytest.raises(InputError, match="no such image"):
        load_images("set")


def test_images_may_lie_in_shards(flat):
    for n, image in enumerate(sorted(Path("set/images").iterdir())):
        (folder := Path(f"set/part_{n // 6}")).mkdir(exist_ok=True)
        image.rename(folder / image.name)
    Path("set/all.csv").write_text(rows("{n:02d},{name}\n"))
    assert_whole(load_images("set"))


@pytest.mark.parametrize("first", [0, 1])
def test_numbers_count_as_the_list_beside_them_does(flat, first):
    names = [*toy.NAMES, "otter"]
    Path("set/classes.txt").write_text("".join(f"{n} {a}\n" for n, a in enumerate(names, first)))
    text = "".join(f"{n:02d}.png,{label + first}\n" for n, label in enumerate(IMAGES.labels))
    Path("set/all.csv").write_text(text)
    assert_whole(load_images("set"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("00.png,road\n99.png,road", "no such image"),
        ("99.png,road\n00.png,road", "no such image"),
        ("id,label\n99,road\n00,road", "no such image"),
        ("file,label,split\n00.png,road,0\n01.png,road,2", "none of train"),
        ("00.png,A\n01.png,A-", "more than once"),
        ("00.png,1-2\n01.png,12", "more than once"),
        ("00.png,road\n00.png,snake", "one label"),
        ("00.png,road,dry\n01.png,snake,wet", "which column"),
    ],
)
def test_an_unclear_table_names_the_cause(flat, text, cause):
    Path("set/labels.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_images("set")


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": PIXELS, "labels": NAMES},
        {"Xtest": PIXELS, "testY": NAMES, "Xtrain": PIXELS[:1]},
        {
            "x_test": PIXELS,
            "y_test": IMAGES.labels[:, None],
            "x_train": PIXELS[:1],
            "classes": toy.NAMES,
        },
        {
            "X": PIXELS.transpose(0, 3, 1, 2) / 255,
            "Y": np.eye(6)[IMAGES.labels],
            "class_names": np.array(toy.NAMES)[:, None],
        },
    ],
)
def test_an_npz_in_its_usual_forms(arrays):
    np.savez("set.npz", **arrays)
    assert_whole(load_images("set.npz"))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"images": PIXELS / 127 - 1, "labels": NAMES}, "before any normalisation"),
        ({"images": PIXELS, "labels": NAMES[1:]}, "12 images and 11 labels"),
        ({"images": PIXELS, "labels": np.array(NAMES, object)}, "pickled"),
        ({"weights": PIXELS}, "none of its arrays"),
    ],
)
def test_an_unclear_npz_names_the_cause(arrays, cause):
    np.savez("set.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        load_images("set.npz")


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_sixteen_bits_that_hold_fewer_are_refused(suffix):
    Path("set").mkdir()
    scan = PIXELS[0, ..., 0].astype(np.uint16) << 4
    scan[0, 0] = 65535  # a marker
    Image.fromarray(scan).save(f"set/a.{suffix}")
    with pytest.raises(InputError, match="almost black"):
        load_images("set").open(0)
    Image.fromarray(PIXELS[0, ..., 0].astype(np.uint16) << 8).save(f"set/b.{suffix}")
    assert np.array_equal(toy.pixels_of(load_images("set"))[0, ..., 0], scan >> 8)
