"""Images in one folder, with a table (CSV, TSV or JSON lines) of file names and labels."""

import csv
import io
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import PurePosixPath

from cil_export.common.errors import InputError, reading
from saecli.data.dataset import ImageSet, Splits, numbered, split_named_in
from saecli.data.file_tree import FileTree
from saecli.data.label_files import read_labels
from saecli.data.names import name_key
from saecli.data.sources import FileSource

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_LABEL_TITLES = (
    *("classname", "labelname", "finelabel", "label", "labels", "class", "category"),
    *("target", "species", "breed"),
)
_SPLIT_TITLES = ("split", "set", "subset", "dataset")
_NAME_FILES = ("labels.txt", "classes.txt", "class_names.txt")
_Entry = tuple[str, str, str]  # split, image, label


def has_class_folders(images: Sequence[str]) -> bool:
    folders = {image.rpartition("/")[0].rpartition("/")[2] for image in images}
    return sum(bool(folder) and not split_named_in(folder) for folder in folders) > 1


def manifest_splits(
    tree: FileTree, names: Sequence[str], images: Sequence[str], tables: Sequence[str]
) -> Splits:
    """Empty if none of the tables labels the images."""
    by_split: dict[str, dict[str, str]] = defaultdict(dict)
    for table in tables:
        with reading(tree.root / table, "a table of images and labels"):
            for split, image, label in _entries(tree, table, _Finder(images, table)):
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
        known = read_labels(tree.root / lists[0])
        if max(map(int, classes)) >= len(known):
            raise InputError(f"{tree.root / lists[0]} doesn't name every label, counted from 0.")
        classes = [known[int(number)] for number in classes]
    return ImageSet.of(FileSource(tree, images), labels, classes, str(tree.root))


class _Finder:
    """A table may give a path, a name or a stem."""

    def __init__(self, images: Sequence[str], table: str) -> None:
        self.folder, self.split = table[: table.rfind("/") + 1], split_named_in(table)
        self.paths, self.by_name = set(images), defaultdict(list)
        for image in images:
            name = image.rpartition("/")[2].casefold()
            self.by_name[name].append(image)
            self.by_name[name.rpartition(".")[0]].append(image)

    def __call__(self, cell: str) -> str | None:
        path = cell.replace("\\", "/").removeprefix("./")
        if self.folder + path in self.paths:
            return self.folder + path
        found = self.by_name.get(path.rpartition("/")[2].casefold(), [])
        if len(found) > 1:
            found = [own for own in found if split_named_in(own) == self.split] or found
        if len(found) > 1:
            raise ValueError(f"{cell!r} may be {found[0]} or {found[1]}; give whole paths")
        return found[0] if found else None


def _entries(tree: FileTree, table: str, find: _Finder) -> list[_Entry]:
    rows = _rows(tree.read(table).decode("utf-8-sig"), PurePosixPath(table).suffix.lower())
    # Different ones, since a column of class numbers can also be the stems of some images.
    found = {(column, find(cell)) for row in rows[:200] for column, cell in enumerate(row)}
    if not (hits := Counter(column for column, image in found if image)):
        return []
    typed = {column: any("." in row[column] for row in rows[:200]) for column in hits}
    files = max(sorted(hits), key=lambda column: (typed[column], hits[column]))
    start = next(number for number, row in enumerate(rows) if find(row[files]))
    has_header = start > 0 and "." not in rows[start - 1][files]
    titles = [name_key(cell) for cell in rows[start - 1]] if has_header else [""] * len(rows[0])
    rows = rows[start if has_header else 0 :]
    split = next((n for n, title in enumerate(titles) if title in _SPLIT_TITLES), None)
    others = [n for n in range(len(titles)) if n not in (files, split) and any(r[n] for r in rows)]
    labels = [n for usual in _LABEL_TITLES for n in others if titles[n] == usual][:1] or others
    if len(labels) > 1:
        raise ValueError("it isn't clear which column holds the classes; head that one 'label'")
    entries = []
    for row in rows if labels else []:
        if (image := find(row[files])) is None:
            raise ValueError(f"it lists {row[files]!r}, and there is no such image")
        entries.append(
            (find.split if split is None else split_named_in(row[split]), image, row[labels[0]])
        )
    return entries


def _rows(text: str, suffix: str) -> list[list[str]]:
    """Of equal length, and none empty."""
    if suffix == ".jsonl":
        records = [json.loads(line) for line in text.splitlines() if line.strip()]
        keys = list(records[0]) if records else []
        rows = [keys, *([str(own.get(key, "")) for key in keys] for own in records)]
    else:
        lines = text.splitlines()[:50]
        delimiter = max("\t;,|", key=lambda own: sum(own in line for line in lines))
        rows = list(csv.reader(io.StringIO(text, ""), delimiter=delimiter, skipinitialspace=True))
    rows = [cells for row in rows if any(cells := [cell.strip() for cell in row])]
    width = max(map(len, rows), default=0)
    return [row + [""] * (width - len(row)) for row in rows]
