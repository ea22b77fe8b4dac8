"""Images in one folder, with a table (CSV, TSV or JSON lines) of file names and labels."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from cil_export.common.errors import InputError, reading
from saecli.data.dataset import ImageSet, Splits, numbered, split_named_in
from saecli.data.file_tree import FileTree
from saecli.data.label_files import read_numbered_labels
from saecli.data.manifest_rows import table_entries
from saecli.data.names import name_key
from saecli.data.sources import FileSource

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_SHARD = re.compile(r"(?i).*(part|batch|shard|chunk|images)[ _-]?\d+")
_NAME_FILES = ("labels.txt", "classes.txt", "class_names.txt")


def has_class_folders(images: Sequence[str]) -> bool:
    folders = {image.rpartition("/")[0].rpartition("/")[2] for image in images}
    return sum(not (split_named_in(own) or _SHARD.fullmatch(own)) for own in folders - {""}) > 1


def manifest_splits(
    tree: FileTree, names: Sequence[str], images: Sequence[str], tables: Sequence[str]
) -> Splits:
    """Empty if none of the tables labels the images."""
    by_split: dict[str, dict[str, str]] = defaultdict(dict)
    for table in tables:
        with reading(tree.root / table, "a table of images and labels"):
            for split, image, label in table_entries(tree, table, images):
                if name_key(earlier := by_split[split].setdefault(image, label)) != name_key(label):
                    raise ValueError(
                        f"it calls {image} {label!r}, which is {earlier!r} elsewhere. Give each "
                        "image one label, and name one table as the data set"
                    )
    lists = [name for name in _NAME_FILES if name in names and not tree.zipped]
    return {split: partial(_read, tree, labels, lists) for split, labels in by_split.items()}


def _read(tree: FileTree, label_of: dict[str, str], lists: list[str]) -> ImageSet:
    images = sorted(label_of)
    images = [images[n] for n in tree.once_each(images, [label_of[image] for image in images])]
    labels, classes = numbered([label_of[image] for image in images])
    if lists and classes and all(map(str.isdecimal, classes)):
        known = read_numbered_labels(tree.root / lists[0])
        if not known.keys() >= set(map(int, classes)):
            raise InputError(
                f"{tree.root / lists[0]} doesn't name every label, counted from {min(known)}."
            )
        classes = [known[int(number)] for number in classes]
    return ImageSet.of(FileSource(tree, images), labels, classes, str(tree.root))
