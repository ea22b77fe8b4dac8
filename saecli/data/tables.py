"""From CSV, JSON, parquet and plain lists to rows of text."""

import csv
import io
import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

from saecli.data.dataset import SPLIT_NAMES

DELIMITED_SUFFIXES = (".csv", ".tsv", ".jsonl")
TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, ".parquet", ".json", ".txt")
PROBED_ROWS = 200
_PATH_AND_REST = re.compile(r"(.*?\.[A-Za-z]{3,4})\s+(.*)")

Rows = list[list[str]]
IsImage = Callable[[str], bool]


def record_rows(records: Sequence[Mapping[Any, object]]) -> Rows:
    """The keys are the first row."""
    keys = dict.fromkeys(key for record in records for key in record)
    cells = [
        ["" if record.get(key) is None else str(record[key]) for key in keys] for record in records
    ]
    return [[*map(str, keys)], *cells]


def table_rows(content: bytes, suffix: str, is_image: IsImage) -> Rows:
    """Of equal length, and none empty. `is_image` shows where in a file the table is."""
    if suffix == ".parquet":
        import pyarrow.parquet as pq  # large, and a bare GPU machine may lack it

        rows = record_rows([*map(flattened, pq.read_table(io.BytesIO(content)).to_pylist())])
    elif suffix == ".json":
        rows = record_rows(_records(json.loads(content), is_image))
    elif suffix == ".jsonl":
        lines = filter(bytes.strip, content.splitlines())
        rows = record_rows([flattened(json.loads(line)) for line in lines])
    else:
        rows = _text_rows(content.decode("utf-8-sig"), is_image)
    rows = [cells for row in rows if any(cells := [cell.strip() for cell in row])]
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
        return [
            record
            for key, inner in content.items()
            for record in _records(inner, is_image, (*keys, key))
        ]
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
