"""Label lists that are kept as tables."""

import csv
import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest

from saecli.common.names import name_key, wnid
from saecli.data.tables import record_rows

NAME_HEADERS = (
    *("classname", "labelname", "displayname", "name", "names", "signname", "finelabel"),
    *("label", "labels", "class", "classes", "classnames", "category", "categories"),
    *("labelnames", "finelabelnames", "categoryname", "species", "object", "description"),
)
INDEX_HEADERS = ("", "#", "index", "idx", "id", "classid", "classindex", "labelid", "no", "output")
_AMOUNT = re.compile(r"count|images|samples|freq|size|support|weight|^n$")
WHOLE_NUMBER = re.compile(r"(\d{1,9})(?:\.0+)?")

Entries = list[tuple[int | None, str]]  # index, name


def from_table(lines: list[str], delimiter: str) -> Entries | None:
    """None if the lines aren't columns: commas also separate the synonyms of one name."""
    reader = csv.reader([f"{line}\n" for line in lines], delimiter=delimiter, skipinitialspace=True)
    rows = [[cell.strip() for cell in row] for row in reader]
    # Whatever stands above the first row of several cells is a title.
    start = next((n for n, row in enumerate(rows) if sum(map(bool, row)) > 1), len(rows))
    rows = rows[start:]
    if not rows or start > len(rows):
        return None
    header = [name_key(cell) for cell in rows[0]]
    numeric = [any(map(WHOLE_NUMBER.fullmatch, row)) for row in rows]
    named = any(key in NAME_HEADERS for key in header)
    has_header = not numeric[0] and (named or (len(rows) > 1 and all(numeric[1:])))
    if not has_header and not (numeric[0] and sum(numeric) > len(rows) / 2):
        return None
    rows = rows[has_header:]
    is_ragged = not has_header and delimiter == "," and len({len(row) for row in rows}) > 1
    if is_ragged and all(WHOLE_NUMBER.fullmatch(row[0]) for row in rows):
        rows = [[row[0], ", ".join(filter(None, row[1:]))] for row in rows]  # unquoted synonyms
    columns = zip_longest(header if has_header else [], *rows, fillvalue="")
    entries = _from_columns([(title, cells) for title, *cells in columns if any(cells)])
    skipped = start or has_header
    if skipped and not named and 0 not in (index for index, _ in entries):
        raise ValueError(
            f"its line {lines[0][:60]!r} may be a heading or class 0. Remove it, give it an "
            "index, or head the columns 'index' and 'name'"
        )
    return entries


def from_records(records: Sequence[Mapping[str, object]]) -> Entries:
    """A list of objects is a table too. An id that is no number says nothing about the order."""
    columns = []
    for key, *cells in zip(*record_rows(records), strict=True):
        is_index = any(map(WHOLE_NUMBER.fullmatch, cells)) or wnid(cells[0])
        if is_index or name_key(key) not in INDEX_HEADERS:
            columns.append((name_key(key), cells))
    return _from_columns(columns)


def _from_columns(columns: list[tuple[str, list[str]]]) -> Entries:
    numbers, synsets, words = [], [], []
    for title, cells in columns:
        if all(map(WHOLE_NUMBER.fullmatch, cells)):
            numbers.append((title, [int(float(cell)) for cell in cells]))
        elif title and title in INDEX_HEADERS and not all(map(wnid, cells)):
            stray = next(cell for cell in cells if not WHOLE_NUMBER.fullmatch(cell))
            raise ValueError(f"its column {title!r} holds {stray[:60]!r}, which is no index")
        elif all(wnid(cell) == cell.lower() for cell in cells):
            synsets = cells
        else:
            words.append((title, cells))
    if not words and not synsets and numbers[1:]:  # classes that are called by numbers
        words = [(title, cells) for title, cells in columns if title in NAME_HEADERS][:1]
        numbers = [pair for pair in numbers if pair[0] not in dict(words)]
    titled = [cells for usual in NAME_HEADERS for title, cells in words if title == usual]
    if not titled and len(words) != 1 and (words or not synsets):
        raise ValueError("it isn't clear which column holds the names; head that one 'name'")
    names = titled[0] if titled else words[0][1] if words else [""] * len(synsets)
    if synsets:
        names = [f"{synset} {name}" for synset, name in zip(synsets, names, strict=True)]

    # Other numbers, such as image counts, say nothing about the order.
    indices = [
        values
        for title, values in numbers
        if title in (*INDEX_HEADERS, *NAME_HEADERS)
        or (len(set(values)) == len(values) >= max(values) and not _AMOUNT.search(title))
    ]
    if len({tuple(value - min(values) for value in values) for values in indices}) > 1:
        raise ValueError("two of its columns could be the output index; keep only one")
    return list(zip(indices[0] if indices else [None] * len(names), names, strict=True))
