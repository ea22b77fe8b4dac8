"""Columns are found by their content, and every file is accounted for."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from cil_export.common.images import Geometry
from saecli import ImageSet, InputError, load_images
from saecli.data.copies import without_copies
from saecli.data.loading import portable

CLASSES = ("snake", "train", "palm tree")  # "train" is no split here
LABELS = [0, 1, 2, 2, 1, 0, 0, 1, 2]
NAMES = [CLASSES[label] for label in LABELS]
WRONG = [CLASSES[label - 1] for label in LABELS]
FILES = [f"{n}.png" for n in range(9)]
PIXELS = np.random.RandomState(0).randint(0, 256, (9, 4, 4, 3)).astype(np.uint8)
ROWS = [*zip(FILES, NAMES, strict=True)]


def save(form):
    for n, pixels in enumerate(PIXELS):
        path = Path("set", form.format(n=n, name=NAMES[n].replace("train", "Train engine")))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def write(files):
    for name, content in files.items():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text(content if isinstance(content, str) else json.dumps(content))


def lines(form, heading=""):
    return heading + "".join(
        form.format(
            n=n,
            name=NAMES[n],
            wrong=WRONG[n],
            label=label,
            from_1=label + 1,
            hot=", ".join("1.0" if own == label else "0.0" for own in range(3)),
            odd=n % 2,
        )
        + "\n"
        for n, label in enumerate(LABELS)
    )


def load(source="set", split="test", classes=CLASSES, said=None):
    listener = (said if said is not None else []).append
    return load_images(source, split, model_classes=lambda: classes, listener=listener)


def names_of(images):
    order = sorted(range(len(images)), key=lambda n: Path(images.name(n)).name)
    return [images.class_names[images.labels[n]] for n in order]


LIST = "\n".join(CLASSES)
TABLES = {
    "an odd title": {"a.csv": lines("s{odd},{n},{name}", "site,picture,dx\n")},
    "numbers, then names": {"a.csv": lines("{n}.png,{label},{name}", "file,label,text\n")},
    "one-hot": {"a.csv": lines("{n}.png, {hot}, {odd}", "file, snake, train, palm tree, blur\n")},
    "numbers from 1": {
        "a.csv": lines("{n},{from_1}.0", "ImageId,Kind\n"),
        "categories.csv": "CategoryId,CategoryName\n3,palm tree\n1,snake\n2,train",
    },
    "a list of numbers": {"all.txt": lines("data/{n}.png {label}"), "labels.txt": LIST},
    "a list of names": {"all.txt": lines("data/{n}.png {name}", "# ours\n")},
    "numbers first": {
        "all.txt": lines("{label} data/{n}.png"),
        "labels.txt": "0 snake\n1 train\n2 palm tree",
    },
    "records": {"a.json": [{"to": {"path": file}, "tags": [name]} for file, name in ROWS]},
    "pairs": {"a.json": {"rows": [[file, name] for file, name in ROWS]}},
    "a map": {"labels.json": {"classes": CLASSES, "labels": dict(enumerate(LABELS))}},
    "by class": {"a.json": {own: [f for f, name in ROWS if name == own] for own in CLASSES}},
    "side numbers": {f"data/{n}.cls": str(own) for n, own in enumerate(LABELS)}
    | {"classes.txt": LIST},
    "side JSON": {f"data/{n}.json": {"width": 4, "kind": own} for n, own in enumerate(NAMES)},
    "any path": {"submitted/submission.csv": lines("{n}.png,{name}")},
}


@pytest.mark.parametrize("files", TABLES.values(), ids=TABLES)
def test_the_classes_are_found_by_content(files):
    save("data/{n}.png")
    write(files | {"README.txt": "These are 9 photos,\nof 3 classes."})
    assert names_of(images := load()) == NAMES
    assert not images.warnings


def test_a_parquet_table_lists_files_or_holds_them():
    save("data/{n}.png")
    pq.write_table(pa.table({"file": FILES, "dx": NAMES}), "set/index.parquet")
    assert names_of(load()) == names_of(load("set/index.parquet")) == NAMES
    content = [Path("set/data", file).read_bytes() for file in FILES]
    pq.write_table(pa.table({"image": content, "label": FILES, "dx": NAMES}), "all.parquet")
    assert names_of(load("all.parquet")) == names_of(load("all.parquet#dx", classes=())) == NAMES
    assert names_of(load("all.parquet", classes=())) == FILES


def test_two_columns_that_fit_are_named_with_the_way_to_choose():
    save("data/{n}.png")
    write({"a.csv": lines("{n}.png,{name},{wrong}", "file,ann,bob\n")})
    with pytest.raises(InputError, match=r"'ann' or 'bob'.*--dataset 'set#ann'"):
        load()
    assert names_of(load("set#ann")) == NAMES
    assert names_of(load(portable("set/a.csv#Bob"))) == WRONG
    write({"a.csv": lines("{n}.png,{wrong},{name}", "file,target,TrueLabel\n")})
    assert names_of(images := load()) == names_of(load(classes=())) == NAMES
    assert "--dataset 'set#target'" in images.warnings[0]
    with pytest.raises(InputError, match="no column 'bob'"):
        load("set#bob")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.csv": lines("{n}.png,1,{odd}", "file,snake,train\n")}, "one label"),
        ({"a.csv": lines("{n}.png,{name},{label}", "file,label,is_train\n")}, "not yes or no"),
        (
            {"a.csv": "file,label,is_train\n0.png,snake,1\n1.png,snake,0\n2.png,snake,"},
            "empty cells",
        ),
        ({"a.csv": "file,snake,train\n0.png,1,0\n1.png,0,1\n2.png,n/a,0"}, "holds 'n/a'"),
        ({"a.csv": lines("{n}.png,{from_1}"), "labels.txt": LIST}, "counted from 0"),
        ({"train.txt": lines("{n}.png {name}"), "test.txt": "0.png a\n99.png b"}, "no such image"),
        (
            {"a.csv": lines("{n}.png,{label}"), "classes.json": CLASSES, "labels.json": WRONG[:3]},
            "they differ",
        ),
    ],
)
def test_what_content_cant_settle_is_refused(files, cause):
    save("data/{n}.png")
    write(files)
    with pytest.raises(InputError, match=cause):
        load()


@pytest.mark.parametrize(("yes", "no"), [("1.0", "0.0"), ("1e+00", "0"), ("Y", "N"), ("TRUE", "")])
def test_a_flag_for_training_in_any_spelling(yes, no):
    save("data/{n}.png")
    text = lines("{n}.png,{name},?", "file,label,is_train\n")
    write({"a.csv": text.replace("?", no, 3).replace("?", yes)})
    assert (names_of(load()), names_of(load(split="train"))) == (NAMES[:3], NAMES[3:])


@pytest.mark.parametrize(("folder", "answer"), [("data", "snake"), ("test", "{wrong}")])
def test_a_sample_of_answers_is_no_labelling(folder, answer):
    save("data/{n}.png")
    save(folder + "/new{n}.png")
    write({"a.csv": lines("{n}.png,{name}"), "b.csv": lines("new{n}.png," + answer)})
    assert names_of(images := load()) == NAMES
    assert "b.csv is not used" in images.warnings[0]


def test_captions_are_no_classes():
    save("{n}.png")
    write({"captions.txt": lines("{n}.png,photo {n} of a {name}")})
    write({f"{n}.txt": f"photo {n}" for n in range(9)})
    write({"sizes.json": {"images": [{"file": file, "width": 4} for file in FILES]}})
    assert load(classes=()).class_names == ()


def test_folders_that_are_no_classes_yield_to_a_table():
    for n in range(9):
        Path(f"set/site_{'ab'[n % 2]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[n]).save(f"set/site_{'ab'[n % 2]}/{n}.png")
    write({"a.csv": lines("{n}.png,{name}", "file,label\n")})
    assert names_of(load()) == NAMES
    assert "disagrees with the folders" in load(classes=()).warnings[0]


@pytest.mark.parametrize(
    "files",
    [
        {"a.csv": lines("{n}.png,?", "file,split\n").replace("?", "val", 3).replace("?", "train")},
        {"test.txt": "0\n1\n2", "test.json": {"snake": ["0"], "palm tree": ["2"]}},
        {"lists/test.txt": "snake/0.png\n1.png\npalm tree/2.png"},
    ],
)
def test_a_table_divides_class_folders(files):
    save("{name}/{n}.png")
    write(files)
    assert sorted(Path(load().name(n)).name for n in range(3)) == ["0", "1", "2"]
    assert (len(load()), len(load(split="train"))) == (3, 6)
    assert not load().warnings


@pytest.mark.parametrize("form", ["{name}", "{label}"])
def test_a_table_that_disagrees_with_the_folders_draws_a_warning(form):
    save("{name}/{n}.png")
    plain, text = load(), lines("{n}.png," + form, "file,label\n")
    write({"a.csv": text})
    assert not load().warnings
    swapped = text.replace("0.png", "?").replace("2.png", "0.png").replace("?", "2.png")
    for changed in swapped, text.rpartition("8.png")[0]:
        write({"a.csv": changed})
        assert "a.csv disagrees with the folders" in load().warnings[0]
        assert load().fingerprint == plain.fingerprint


@pytest.mark.parametrize(
    "twin",
    ["{name}/masks/{n}.png", "{name}/{n}_mask.png", "small/{name}/{n}.jpg", "masks/{n}.png"],
)
def test_masks_and_second_copies_draw_a_warning(twin):
    save("{name}/{n}.png")
    save(twin)
    assert "9 of the 18 images in set are named after another" in load().warnings[0]


def test_every_file_is_used_or_counted():
    for split in "train", "test":
        save(split + "/{name}/{n}.png")
    write({"notes.md": "", ".DS_Store": ""})
    assert not load(said=(said := [])).warnings
    assert said[0].text == "Read set: class folders; the test split; 9 images of 3 classes."
    for part in "1 that are no images", "1 hidden":
        assert part in said[1].text
    write({"test/snake/raw.dng": ""})
    assert "1 in no known image format (such as test/snake/raw.dng)" in load().warnings[0]
    shutil.copytree("set/test", "set/more")
    assert "9 outside the splits" in load().warnings[0]


def test_an_unread_list_of_splits_draws_a_warning():
    save("{name}/{n}.png")
    write({"train_test_split.txt": lines("{n}.png {odd}")})
    assert "such as train_test_split.txt" in load().warnings[0]


def test_identical_images_count_once():
    order = [*range(9), 0, 1, 1]
    images = ImageSet.from_arrays(PIXELS[order], [*LABELS, 0, 1, 2], CLASSES)
    for _ in "found", "remembered":
        kept, (warning,) = without_copies(images, Geometry(), (4, 4))
        assert kept.rows.tolist() == [*range(9)]
        assert warning.startswith("3 images") and "1 of them have another class" in warning
    assert without_copies(kept, Geometry(), (4, 4)) == (kept, [])


@pytest.mark.slow
def test_evaluation_finds_its_column_and_counts_copies_once(measure):
    plain = measure()
    rows = ["picture,site,dx"]
    for n, image in enumerate(2 * sorted(Path("images").glob("*/*"))):
        shutil.copy(image, f"images/{n}.png")
        rows.append(f"{n}.png,{'ab'[n % 2]},{image.parent.name}")
    for folder in [*Path("images").glob("*/")]:
        shutil.rmtree(folder)
    Path("images/all.csv").write_text("\n".join(rows))
    Image.fromarray(PIXELS[0]).save("images/stray.png")
    doubled = measure()
    assert doubled["images"] == plain["images"]
    assert doubled["models"][-1]["asr_interval"] == plain["models"][-1]["asr_interval"]
    assert "stray.png" in doubled["warnings"][0] and "120 images" in doubled["warnings"][1]
