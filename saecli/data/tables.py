"""Tables as rows of text, and which of their columns hold the classes and the splits."""

import csv
import io
import json
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from cil_export.common.errors import InputError
from saecli.common.names import NameIndex, name_key
from saecli.data.dataset import SPLIT_NAMES, split_named_in

DELIMITED_SUFFIXES = (".csv", ".tsv", ".jsonl")
TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, ".parquet", ".json", ".txt")
PROBED_ROWS = 200
_PATH_AND_REST = re.compile(r"(.*?\.[A-Za-z]{3,4})\s+(.*)")

Rows = list[list[str]]
IsImage = Callable[[str], bool]
# In the order of preference.
_LABEL_TITLES = (
    r"(true|(ground)?truth|gt|actual)\.?(label|class|category)(name|id)?|groundtruth",
    *("classname", "labelname", "finelabel", "label", "labels", "class", "category"),
    *("target", "species", "breed", r"cls|(label|class|category)(name|id|index|idx)"),
)
_SPLIT_TITLES = ("split", "set", "subset", "dataset", "partition", "usage")
_OTHER_SPLITS = {"dev": "val", "holdout": "test"}
_FLAG_TITLE = re.compile(rf"(is)?({'|'.join(SPLIT_NAMES)})(img|image|set)?")
_ANSWERS = {
    **dict.fromkeys(("true", "t", "yes", "y"), True),
    **dict.fromkeys(("false", "f", "no", "n", ""), False),
}
_PROBED_VALUES = 5000


def record_rows(records: Sequence[Mapping[Any, object]]) -> Rows:
    """The keys are the first row."""
    keys = dict.fromkeys(key for record in records for key in record)
    rows = [list(keys), *([record.get(key) for key in keys] for record in records)]
    return [["" if cell is None else str(cell) for cell in row] for row in rows]


def table_rows(content: bytes, suffix: str, is_image: IsImage) -> Rows:
    """Of equal length, and none empty. `is_image` shows where in a file the table is."""
    if suffix == ".parquet":
        import pyarrow.parquet as pq

        rows = record_rows([*map(flattened, pq.read_table(io.BytesIO(content)).to_pylist())])
    elif suffix == ".json":
        rows = record_rows(_records(json.loads(content), is_image))
    elif suffix == ".jsonl":
        lines = filter(bytes.strip, content.splitlines())
        rows = record_rows([flattened(json.loads(line)) for line in lines])
    else:
        # Fixed-width exports pad their cells with NULs, which would make a class of their own.
        rows = _text_rows(content.decode("utf-8-sig").replace("\0", ""), is_image)
    rows = [[cell.strip() for cell in row] for row in rows if any(map(str.strip, row))]
    width = max(map(len, rows), default=0)
    return [row + [""] * (width - len(row)) for row in rows]


def flattened(value: object, title: str = "") -> dict[str, object]:
    """Nested values get titles such as `truth.label`."""
    if isinstance(value, list):
        return flattened(value[0] if len(value) == 1 else dict(enumerate(value, 1)), title)
    if not isinstance(value, dict):
        return {title: value}
    parts = (flattened(inner, f"{title}.{key}".lstrip(".")) for key, inner in value.items())
    return {key: cell for part in parts for key, cell in part.items()}


def _records(content: object, is_image: IsImage, keys: tuple[str, ...] = ()) -> list[dict]:
    """The items of each list or map that names images. The keys above an item are cells of it."""
    if isinstance(content, dict) and any(map(is_image, islice(content, PROBED_ROWS))):
        content = [{"file": key, **flattened(value)} for key, value in content.items()]
    if isinstance(content, dict):
        parts = (_records(inner, is_image, (*keys, key)) for key, inner in content.items())
        return [record for part in parts for record in part]
    above = {f"key{depth}": key for depth, key in enumerate(keys, 1)}
    items = [above | flattened(item) for item in content] if isinstance(content, list) else []
    cells = (cell for item in items[:PROBED_ROWS] for key, cell in item.items() if key not in above)
    return items if any(is_image(str(cell)) for cell in cells) else []


def _text_rows(text: str, is_image: IsImage) -> Rows:
    lines = [line for line in map(str.strip, text.splitlines()) if line]
    delimiter = max("\t;,|", key=lambda mark: sum(mark in line for line in lines[:50]))
    probed = csv.reader(lines[:PROBED_ROWS], delimiter=delimiter, skipinitialspace=True)
    if any(is_image(cell.strip()) for row in probed if row[1:] for cell in row):
        return list(csv.reader(io.StringIO(text, ""), delimiter=delimiter, skipinitialspace=True))
    return [_spaced_cells(line, is_image) for line in lines if not line.startswith("#")]


def _spaced_cells(line: str, is_image: IsImage) -> list[str]:
    """A path may hold spaces, and so may the class name after it."""
    match = _PATH_AND_REST.fullmatch(line)
    if not match or not is_image(match[1]):
        return [line] if is_image(line) and not line.split()[0].isdecimal() else line.split()
    words = match[2].split()
    is_name = not any(word.isdecimal() or word.lower() in SPLIT_NAMES for word in words)
    return [match[1], match[2]] if is_name else [match[1], *words]


class Column(NamedTuple):
    title: str  # its number, if it has none
    cells: Sequence[str]
    meanings: Mapping[str, str] = {}  # the names that numbers stand for
    named_by: str = ""  # the file that says so

    @property
    def key(self) -> str:
        return name_key(self.title)

    def names(self) -> list[str]:
        return [self.meanings.get(cell, cell) for cell in self.cells]


class Hints(NamedTuple):
    """What settles a reading, besides the files."""

    source: str
    chosen: Sequence[str]  # titles, from SOURCE#COLUMN
    classes: Callable[[], Sequence[str]]  # the models'

    def chooses(self, column: Column) -> bool:
        return column.key in map(name_key, self.chosen)

    def remedy(self, column: Column) -> str:
        return f"--dataset {shlex.quote('#'.join([self.source, *self.chosen, column.title]))}"

    def known(self, names: Iterable[str]) -> tuple[int, int]:
        """How many of the different names are classes, and out of how many."""
        index, different = NameIndex(self.classes()), dict.fromkeys(filter(None, names))
        probed = [*islice(different, _PROBED_VALUES)] if index.names else []
        return sum(bool(index.candidates(name)) for name in probed), len(probed)


def titled_as_labels(columns: Sequence[Column]) -> list[Column]:
    """The one with the most usual title, if any."""
    for title in _LABEL_TITLES:
        for column in columns:
            if re.fullmatch(title, column.key):
                return [column]
    return []


def choose_labels(
    columns: Sequence[Column],
    titled: Sequence[Column],
    otherwise: Sequence[Column],
    hints: Hints,
    origin: object,
) -> tuple[Column | None, list[str]]:
    """The column whose values are the models' classes, and a warning if another may be meant.

    Where the values don't settle it, `titled` does, and then `otherwise`.
    """
    for column in columns:
        if hints.chooses(column):
            return column, []
    counts = [(column, *hints.known(column.names())) for column in columns]
    most = max((known for _, known, total in counts if 2 * known > total), default=0)
    # The data may have many classes that the models lack, but then the title must vouch for it.
    fitting = [
        column
        for column, known, total in counts
        if 2 * known > total or (column in titled and 2 * known > most)
    ]
    best = [column for column in fitting if column in titled] or fitting or titled or otherwise
    if not best:
        return None, []
    names = [*map(name_key, best[0].names())]
    rivals = [column for column in (*best, *fitting) if [*map(name_key, column.names())] != names]
    if any(rival in best for rival in rivals):
        raise InputError(
            f"In {origin}, it isn't clear which column holds the classes: "
            f"{' or '.join(repr(column.title) for column in best[:5])}. "
            f"Choose one, as in {hints.remedy(best[0])}."
        )
    # Numbers or finer classes that go with the names are no other reading.
    for column in titled:
        if len({*zip(column.cells, names, strict=True)}) > len({*column.cells}):
            rivals.append(column)
    if not rivals:
        return best[0], []
    return best[0], [
        f"In {origin}, the classes are read from the column {best[0].title!r}, but "
        f"{rivals[0].title!r} may hold them too. Choose that one with {hints.remedy(rivals[0])}."
    ]


def one_hot(columns: Sequence[Column], hints: Hints) -> tuple[list[Column], list[Column]]:
    """Any columns of yes and no, one for each class: as one column, and as they were."""
    flags = [column for column in columns if _may_flag_a_class(column)]
    classes = [column for column in flags if hints.known([column.title])[0]]
    is_needed = not titled_as_labels(columns)
    for group in flags, classes:
        hot = [
            [column.title for column, cell in zip(group, row, strict=True) if _answer(cell)]
            for row in zip(*(column.cells for column in group), strict=True)
        ]
        if len(group) > 1 and max(map(len, hot)) == 1:
            for column in group if is_needed else ():
                _require_answers(column)
            return [Column("one-hot", ["".join(titles) for titles in hot])], group
    if len(classes) > 1 and is_needed:
        raise ValueError(f"a row has the classes {max(hot, key=len)}; give each image one label")
    return [], []


def _may_flag_a_class(column: Column) -> bool:
    if titled_as_labels([column]) or _is_split_flag(column, bare=False):
        return False
    answers = [_answer(cell) for cell in column.cells if cell]
    return answers.count(None) < len(answers) / 2


@lru_cache
def _answer(cell: str) -> bool | None:
    """None if it says neither yes nor no."""
    with suppress(ValueError):
        return {1.0: True, 0.0: False}.get(float(cell))
    return _ANSWERS.get(cell.lower())


def _require_answers(column: Column) -> None:
    for cell in column.cells:
        if _answer(cell) is None:
            raise ValueError(f"its column {column.title!r} holds {cell!r}, not yes or no")


def row_splits(columns: Sequence[Column]) -> tuple[list[Column], list[str]]:
    """The columns that give each row's split, and what they say. Both are empty if none does."""
    for column in columns:
        meaning = {
            cell: SPLIT_NAMES.get(name_key(cell), _OTHER_SPLITS.get(cell.lower(), ""))
            for cell in {*column.cells}
        }
        if column.key in _SPLIT_TITLES:
            meaning = {cell: split or split_named_in(cell) for cell, split in meaning.items()}
        unknown = [cell for cell, split in meaning.items() if not split]
        may_be_class = titled_as_labels([column]) or (column.key.isdecimal() and len(meaning) < 2)
        if not unknown and not may_be_class:
            return [column], [meaning[cell] for cell in column.cells]
        if column.key in ("split", "partition") or (column.key == "set" and any(meaning.values())):
            raise ValueError(f"its split {min(unknown)!r} is none of train, val and test")
    flags = [column for column in columns if _is_split_flag(column, bare=True)]
    if not flags:
        return [], []
    named = [SPLIT_NAMES[_FLAG_TITLE.sub(r"\2", column.key)] for column in flags]
    splits = ["test" if "train" in named else "train"] * len(flags[0].cells)
    for column, split in zip(flags, named, strict=True):
        _require_answers(column)
        # Blanks mean no only where nothing else does.
        if "" in column.cells and any(cell and not _answer(cell) for cell in column.cells):
            raise ValueError(f"its column {column.title!r} holds yes, no and empty cells")
        for row, cell in enumerate(column.cells):
            splits[row] = split if _answer(cell) else splits[row]
    return flags, splits


def _is_split_flag(column: Column, bare: bool) -> bool:
    """Such as `is_train`. A `bare` one lacks the "is", and may be a class."""
    match = _FLAG_TITLE.fullmatch(column.key)
    return bool(match and (match[1] or (bare and _answer(column.cells[0]) is not None)))
