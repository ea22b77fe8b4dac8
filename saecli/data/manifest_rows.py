"""Which columns of a table hold the image, its label and its split."""

import csv
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

from saecli.data.dataset import SPLIT_NAMES, split_named_in
from saecli.data.file_tree import FileTree
from saecli.data.folders import images_among
from saecli.data.names import name_key

_LABEL_TITLES = (
    *("classname", "labelname", "finelabel", "label", "labels", "class", "category"),
    *("target", "species", "breed"),
)
_FILE_TITLES = re.compile(r".*(file|path|image|img|photo).*|id|name")
_INDEX_TITLES = ("", "unnamed:0", "index")  # as pandas writes them
# Columns that say yes or no, with the split for each answer.
_SPLIT_FLAGS = {
    **dict.fromkeys(("isvalid", "isval", "istest"), ("test", "train")),
    **dict.fromkeys(("istrain", "istraining", "istrainingimg"), ("train", "test")),
}
_OTHER_SPLITS = {"dev": "val", "holdout": "test"}
Entry = tuple[str, str, str]  # split, image, label


class _Finder:
    """A table may give a path, a name or a stem."""

    def __init__(self, images: Sequence[str], table: str) -> None:
        self.folder, self.split = table[: table.rfind("/") + 1], split_named_in(table)
        self.paths, self.by_name = set(images), defaultdict(list)
        self.parents = set(map(_parent, images)) - {""}
        for image in images:
            name = image.rpartition("/")[2].casefold()
            self.by_name[name].append(image)
            self.by_name[name.rpartition(".")[0]].append(image)

    def __call__(self, cell: str) -> str | None:
        path = cell.replace("\\", "/").removeprefix("./")
        if self.folder + path in self.paths:
            return self.folder + path
        found = self.by_name.get(path.rpartition("/")[2].casefold(), [])
        # A path from another machine may be wrong, but not about a split or a folder that is here.
        if (parent := _parent(path)) in self.parents:
            found = [own for own in found if _parent(own) == parent]
        if split := split_named_in(path.rpartition("/")[0]):
            found = [own for own in found if split_named_in(own.rpartition("/")[0]) in ("", split)]
        if len(found) > 1:
            found = [own for own in found if split_named_in(own) == self.split] or found
        if len(found) > 1:
            raise ValueError(f"{cell!r} may be {found[0]} or {found[1]}; give whole paths")
        return found[0] if found else None

    def is_elsewhere(self, cell: str) -> bool:
        """Whether only some other folder has an image of that name."""
        return cell.replace("\\", "/").rpartition("/")[2].casefold() in self.by_name


def _parent(path: str) -> str:
    return path.rpartition("/")[0].rpartition("/")[2].casefold()


def table_entries(tree: FileTree, table: str, images: Sequence[str]) -> list[Entry]:
    """Empty if it doesn't label these images."""
    find = _Finder(images, table)
    rows = _rows(tree.read(table).decode("utf-8-sig"), PurePosixPath(table).suffix.lower())
    # Different ones, since a column of class numbers can also be the stems of some images.
    found = {(column, find(cell)) for row in rows[:200] for column, cell in enumerate(row)}
    if not (hits := Counter(column for column, image in found if image)):
        if stray := next((c for row in rows[:9] for c in row if find.is_elsewhere(c)), None):
            raise ValueError(f"it lists {stray!r}, and there is no such image")
        return []
    titles, rows = _under_heading(rows, find)
    files = _file_column(titles, rows, hits, find)
    column, splits = _splits(titles, rows) or (None, [find.split] * len(rows))
    others = [n for n in range(len(titles)) if n not in (files, column) and any(r[n] for r in rows)]
    labels = [n for usual in _LABEL_TITLES for n in others if titles[n] == usual][:1]
    labels = labels or [n for n in others if not (any(titles) and titles[n] in _INDEX_TITLES)]
    if len(labels) > 1:
        raise ValueError("it isn't clear which column holds the classes; head that one 'label'")
    entries = []
    for row, split in zip(rows, splits, strict=True) if labels else []:
        if (image := find(row[files])) is None:
            raise ValueError(f"it lists {row[files]!r}, and there is no such image")
        entries.append((split, image, row[labels[0]]))
    return entries


def _under_heading(rows: list[list[str]], find: _Finder) -> tuple[list[str], list[list[str]]]:
    """The titles and the rows. One whose image is missing is still a row, and no heading."""
    first = next(number for number, row in enumerate(rows) if any(map(find, row)))
    below = {cell for row in rows[first:] for cell in row if cell}
    while first and (images_among(rows[first - 1]) or below.intersection(rows[first - 1])):
        if any(name_key(cell) in _LABEL_TITLES for cell in rows[first - 1]):
            break
        first -= 1
    return [*map(name_key, rows[first - 1])] if first else [""] * len(rows[0]), rows[first:]


def _file_column(
    titles: list[str], rows: list[list[str]], hits: Counter[int], find: _Finder
) -> int:
    def fitness(column: int) -> tuple[bool, bool, bool, int]:
        is_typed, title = any("." in row[column] for row in rows[:200]), titles[column]
        is_likely = bool(_FILE_TITLES.fullmatch(title))
        return is_typed, is_likely, title not in _LABEL_TITLES, hits[column]

    best, *tied = (n for n in sorted(hits) if fitness(n) == max(map(fitness, hits)))
    if any(find(row[best]) != find(row[other]) for other in tied for row in rows[:200]):
        raise ValueError("it isn't clear which column names the images; head that one 'file'")
    return best


def _splits(titles: list[str], rows: list[list[str]]) -> tuple[int, list[str]] | None:
    """The column that gives each row's split, and what it says."""
    for column, title in enumerate(titles):
        cells = [row[column].lower() for row in rows]
        if title in _SPLIT_FLAGS:
            yes, no = _SPLIT_FLAGS[title]
            return column, [yes if cell in ("1", "true", "yes") else no for cell in cells]
        meaning = {
            cell: SPLIT_NAMES.get(name_key(cell), _OTHER_SPLITS.get(cell)) for cell in {*cells}
        }
        if title in ("split", "set", "subset", "dataset", "partition", "usage"):
            meaning = {cell: own or split_named_in(cell) for cell, own in meaning.items()}
        unknown = [cell for cell, own in meaning.items() if not own]
        if not unknown and title not in _LABEL_TITLES and (title or len(meaning) > 1):
            return column, [meaning[cell] or "" for cell in cells]
        if title in ("split", "partition") or (title == "set" and len(unknown) < len(meaning)):
            raise ValueError(f"its split {min(unknown)!r} is none of train, val and test")
    return None


def _rows(text: str, suffix: str) -> list[list[str]]:
    """Of equal length, and none empty."""
    if suffix == ".jsonl":
        records = [json.loads(line) for line in text.splitlines() if line.strip()]
        keys = list(records[0]) if records else []
        rows = [
            keys,
            *(["" if own.get(key) is None else str(own[key]) for key in keys] for own in records),
        ]
    else:
        lines = text.splitlines()[:50]
        delimiter = max("\t;,|", key=lambda own: sum(own in line for line in lines))
        rows = list(csv.reader(io.StringIO(text, ""), delimiter=delimiter, skipinitialspace=True))
    rows = [cells for row in rows if any(cells := [cell.strip() for cell in row])]
    width = max(map(len, rows), default=0)
    return [row + [""] * (width - len(row)) for row in rows]
