"""Image files with their splits and classes, and reading those from the folders that hold them."""

import csv
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from posixpath import basename, splitext

from cil_export.common.errors import InputError, reading
from saecli.common.names import listing, name_key
from saecli.data.account import Loaded, Splits
from saecli.data.dataset import SPLIT_NAMES, UNLABELLED, ImageSet, split_named_in
from saecli.data.file_tree import FileTree, images_among
from saecli.data.sources import FileSource

_FIRST_OR_LAST_WORD = re.compile(r"^[a-z]+[ _.-]+"), re.compile(r"[ _.-]+[a-z]+$")
_TWINS_BY_CHANCE = 0.1
ANNOTATIONS = "val_annotations.txt"


@dataclass
class LabelledFiles:
    splits: dict[str, dict[str, str]] = field(default_factory=dict)  # each image's label, or ""
    meanings: dict[str, str] = field(default_factory=dict)  # the class names of some labels
    tables: list[str] = field(default_factory=list)  # the other files that were read
    layout: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def classes(self) -> list[str]:
        found = {label for labels in self.splits.values() for label in labels.values()}
        return sorted(found - {""})

    def add(self, image: str, split: str, label: str) -> None:
        labels = self.splits.setdefault(split, {})
        earlier = labels[image] = labels.get(image) or label
        if label and name_key(earlier) != name_key(label):
            raise ValueError(
                f"it calls {image} {label!r}, which is {earlier!r} elsewhere. Give each image one "
                "label, and name one table as the data set"
            )

    def absorb(self, other: "LabelledFiles") -> None:
        for split, labels in other.splits.items():
            for image, label in labels.items():
                self.add(image, split, label)
        for number, name in other.meanings.items():
            if self.meanings.setdefault(number, name) != name:
                raise ValueError(f"its class {number} is {name!r}, unlike in another table")
        self.take_notes(other)

    def take_notes(self, other: "LabelledFiles") -> None:
        self.tables += other.tables
        self.layout += other.layout
        self.columns += other.columns
        self.warnings += other.warnings

    def split_by(self, split_of: dict[str, str]) -> None:
        """Divide the images that have no split."""
        for image, label in self.splits.pop("").items():
            self.add(image, split_of.get(image, ""), label)

    def leaked(self) -> list[str]:
        """The images that are for both training and testing."""
        tested = {*self.splits.get("test", ()), *self.splits.get("val", ())}
        return sorted(tested.intersection(self.splits.get("train", ())))

    def loaders(self, tree: FileTree) -> Splits:
        filled = {split: labels for split, labels in self.splits.items() if labels}
        return {split: partial(self._load, tree, labels) for split, labels in filled.items()}

    def _load(self, tree: FileTree, label_of: dict[str, str]) -> Loaded:
        listed = sorted(label_of)
        files = [listed[n] for n in tree.once_each(listed, [label_of[name] for name in listed])]
        position = {label: n for n, label in enumerate(sorted({*label_of.values()} - {""}))}
        images = ImageSet.of(
            FileSource(tree, files),
            [position.get(label_of[name], UNLABELLED) for name in files],
            [self.meanings.get(label, label) for label in position],
            str(tree.root),
        )
        layout = ", and ".join(self.layout)
        if files != listed:
            layout += f", and {len(listed) - len(files):,} further links counted once"
        return Loaded(
            images,
            layout,
            [*listed, *self.tables],
            [name for labels in self.splits.values() for name in labels],
            self.columns,
            [*self.warnings, *_twins(tree, files, label_of)],
        )


def _twins(tree: FileTree, files: list[str], label_of: dict[str, str]) -> list[str]:
    """A warning if many images are named after another one, as masks and second copies are."""
    stems = [splitext(basename(name))[0].casefold() for name in files]
    classes = {*label_of.values()}
    # Where each class numbers its images from the start, only twins within a class show anything.
    are_unique = max(Counter(stems).values()) <= 2 < len(classes)
    first: dict[tuple[str, str], str] = {}
    pairs: dict[str, str] = {}
    for stem, name in sorted(zip(stems, files, strict=True), key=lambda pair: len(pair[0])):
        inner = [folder for folder in name.split("/")[:-1] if folder in classes]
        home = "" if are_unique else (inner or [label_of[name]])[-1]
        cores = stem, *(word.sub("", stem) for word in _FIRST_OR_LAST_WORD)
        twins = [first[home, core] for core in cores if (home, core) in first]
        if twins:
            pairs[name] = twins[0]
        else:
            first[home, stem] = name
    if len(pairs) <= _TWINS_BY_CHANCE * len(files):
        return []
    name, twin = next(iter(pairs.items()))
    return [
        f"{len(pairs):,} of the {len(files):,} images in {tree.root} are named after another, as "
        f"{name} is after {twin}. All are used. If they are masks or copies, move them out."
    ]


def folder_labels(tree: FileTree, names: list[str]) -> LabelledFiles:
    images = images_among(names)
    if not images:
        raise InputError(
            f"{tree.root} holds no images, parquet files or CIFAR batches. Unpack any archives, "
            "and name a folder with one folder of images per class."
        )
    top = ""
    while True:
        folders = _by_folder(images, top)
        nested = {name for name, files in folders.items() if _has_folders(files, top, name)}
        splits = _split_folders(set(folders) - {""}, nested, tree.root / top)
        if splits or len(folders) > 1 or not nested:
            break
        top += f"{nested.pop()}/"  # an archive's single wrapping folder
    result = LabelledFiles()
    parts = {split: (folders[name], f"{top}{name}/") for name, split in splits.items()}
    for split, (members, prefix) in (parts or {"": (images, top)}).items():
        result.splits[split] = _classes(tree, names, members, prefix, result.tables)
    words = f"{top}words.txt"
    if words in names:
        result.meanings = {key: f"{key} {meaning}" for key, meaning in _table(tree, words).items()}
        result.tables.append(words)
    result.layout.append("class folders" if result.classes() else "a folder of images")
    return result


def _split_folders(folders: set[str], nested: set[str], parent: Path) -> dict[str, str]:
    """The split that each folder stands for. Empty if they are classes, as "train" can be."""
    worded = {name: split_named_in(name) for name in nested if split_named_in(name)}
    splits = {name: SPLIT_NAMES[name.lower()] for name in folders if name.lower() in SPLIT_NAMES}
    if len(set(worded.values())) > 1:
        splits |= worded
    if not (splits.keys() & nested or splits.keys() == folders):
        return {}
    chosen = list(splits.values())
    unclear = [name for name, split in splits.items() if chosen.count(split) > 1]
    if "train" not in chosen or len(chosen) < 2:  # one of the others may be the missing split
        unclear += folders - splits.keys()
    if unclear:
        raise InputError(
            f"In {parent}, it isn't clear which split {listing(sorted(unclear))} would be. "
            "Keep only train, test and val there, or name one folder of classes."
        )
    return splits


def _by_folder(names: list[str], prefix: str) -> dict[str, list[str]]:
    """Files directly under `prefix` go under the empty name."""
    folders = defaultdict(list)
    for name in names:
        folder, separator, _ = name[len(prefix) :].partition("/")
        folders[folder if separator else ""].append(name)
    return folders


def _has_folders(files: list[str], prefix: str, folder: str) -> bool:
    return any("/" in file[len(prefix) + len(folder) + 1 :] for file in files)


def _classes(
    tree: FileTree, names: list[str], images: list[str], prefix: str, tables: list[str]
) -> dict[str, str]:
    """Each image's class. A table that gives them is added to `tables`."""
    folders = _by_folder(images, prefix)
    if [*folders] == prefix.split("/")[-2:-1]:  # train/train/, as archives often unpack
        prefix += f"{next(iter(folders))}/"
        folders = _by_folder(images, prefix)
    if set(folders) != {"images"}:
        return {image: folder for folder, members in folders.items() for image in members}
    classes, annotations = {}, prefix + ANNOTATIONS
    if annotations in names:
        classes = _table(tree, annotations)
        tables.append(annotations)
    return {image: classes.get(image.rpartition("/")[2], "") for image in images}


def _table(tree: FileTree, name: str) -> dict[str, str]:
    with reading(tree.root / name, "Tiny-ImageNet's tab-separated text"):
        lines = tree.read(name).decode("utf-8-sig").splitlines()
        rows = list(csv.reader(filter(None, map(str.strip, lines)), delimiter="\t"))
        for row in rows:
            if len(row) < 2:
                raise ValueError(f"the line {row[0][:60]!r} has no tab")
        return {row[0].strip(): row[1].strip() for row in rows}
