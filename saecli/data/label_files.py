"""Label lists as people keep them, read into class names in the order of the outputs."""

import csv
import json
import re
from pathlib import Path

from cil_export.common.errors import InputError, reading
from saecli.common.inputs import read_text
from saecli.data.names import name_key, require_distinct, wnid

_NAME_HEADERS = (
    *("classname", "labelname", "displayname", "name", "names", "signname", "finelabel"),
    *("label", "labels", "class", "classes", "classnames", "category", "categories"),
    *("labelnames", "finelabelnames", "species", "object", "description"),
)
_INDEX_HEADERS = ("", "#", "index", "idx", "id", "classid", "classindex", "labelid", "no", "output")
_NUMBERED = re.compile(r"(\d+)(?:\s*[:=.)]\s*|\s+-\s+|\s+)(\D.*|\S.*)")
_WHOLE_NUMBER = re.compile(r"(\d{1,9})(?:\.0+)?")

Entries = list[tuple[int | None, str]]


def read_labels(path: str | Path) -> tuple[str, ...]:
    """Read a name per line, `index name` lines, CSV, ImageNet synset lines, or JSON."""
    text = read_text(Path(path), "a label list").strip()
    with reading(path, "a label list"):
        is_json = text.startswith(("[", "{"))
        names = _in_order(_from_json(json.loads(text)) if is_json else _from_lines(text))
    if len(names) < 2:
        raise InputError(
            f"{path} names {len(names)} of the two or more classes needed, one a line."
        )
    require_distinct(names, path)
    return names


def _in_order(entries: Entries) -> tuple[str, ...]:
    indices = [index for index, _ in entries if index is not None]
    if indices:
        expected = set(range(first := min(min(indices), 1), first + len(entries)))
        if missing := sorted(expected - set(indices)):
            raise ValueError(f"its indices must run without gap or repeat, and lack {missing[0]}")
        entries = sorted(entries)
    names = tuple(" ".join(name.split()) for _, name in entries)
    if "" in names:
        raise ValueError(f"output {names.index('')} has no name")
    return names


def _from_json(content: object) -> Entries:
    if isinstance(content, list):
        return [(None, _json_name(name)) for name in content]
    assert isinstance(content, dict)
    for key, value in sorted(content.items()):
        if name_key(key) in ("id2label", "label2id", *_NAME_HEADERS) and isinstance(
            value, list | dict
        ):
            return _from_json(value)
    if all(key.strip().isdecimal() for key in content):
        return [(int(index), _json_name(name)) for index, name in content.items()]
    if all(type(index) is int for index in content.values()):
        return [(index, name) for name, index in content.items()]
    raise ValueError("its JSON is neither a list of names nor a map between indices and names")


def _json_name(value: object) -> str:
    match value:
        case str():
            return value
        case [str(synset), str(words)] if wnid(synset):  # Keras's imagenet_class_index.json
            return f"{synset} {words}"
    raise ValueError(f"{json.dumps(value)[:60]} is not a class name")


def _from_lines(text: str) -> Entries:
    lines = [line.rstrip(" ") for line in text.splitlines() if line.strip(' \t,;"\xa0')]
    lines = [line for line in lines if not re.match(r"\s*(#(?![,;\t])|sep=.$)", line)]
    if stray := next(
        (line for line in lines if line.lstrip().startswith(("```", "{", '["'))), None
    ):
        raise ValueError(f"it mixes plain lines with {stray[:30]!r}; keep only the list itself")
    for delimiter in "\t;,":
        if (entries := _from_table(lines, delimiter)) is not None:
            return entries
    names = [_unquote(line.strip(" \t,;")) for line in lines]
    if len(names) > 1 and _is_header(names[0].split()):
        names = names[1:]
    numbered = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if len(numbered) == len(names):
        return [(int(match[1]), _unquote(match[2])) for match in numbered]
    # A list may hold names like "50 mph", but a run of indices with a stray line is damaged.
    if len(numbered) > 1 and [int(match[1]) for match in numbered[:2]] in ([0, 1], [1, 2]):
        stray = next(name for name in names if not _NUMBERED.fullmatch(name))
        raise ValueError(f"the line {stray[:60]!r} has no index, unlike the others")
    if sum(bool(wnid(name)) for name in names) > len(names) / 2 and not all(map(wnid, names)):
        stray = next(name for name in names if not wnid(name))
        raise ValueError(f"the line {stray[:60]!r} has no WordNet id, unlike the others")
    return [(None, name) for name in names]


def _unquote(name: str) -> str:
    return name[1:-1] if len(name) > 1 and name[0] == name[-1] and name[0] in "\"'" else name


def _is_header(cells: list[str]) -> bool:
    keys = [name_key(cell) for cell in cells]
    known = all(key in (*_NAME_HEADERS, *_INDEX_HEADERS) for key in keys)
    return known and any(key in _NAME_HEADERS for key in keys)


def _from_table(lines: list[str], delimiter: str) -> Entries | None:
    """None if the lines aren't columns: commas also separate the synonyms of one name."""
    rows = [
        [cell.strip() for cell in row]
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    ]
    # Whatever stands above the first row of several cells is a title.
    start = next((n for n, row in enumerate(rows) if sum(map(bool, row)) > 1), len(rows))
    rows = rows[start:]
    if not rows or start > len(rows):
        return None
    header = [name_key(cell) for cell in rows[0]]
    numeric = [any(map(_WHOLE_NUMBER.fullmatch, row)) for row in rows]
    named = any(key in _NAME_HEADERS for key in header)
    has_header = not numeric[0] and (named or (len(rows) > 1 and all(numeric[1:])))
    if not has_header and not (numeric[0] and sum(numeric) > len(rows) / 2):
        return None
    rows = rows[has_header:]
    is_ragged = not has_header and delimiter == "," and len({len(row) for row in rows}) > 1
    if is_ragged and all(_WHOLE_NUMBER.fullmatch(row[0]) for row in rows):
        rows = [[row[0], ", ".join(filter(None, row[1:]))] for row in rows]  # unquoted synonyms
    width = max(map(len, rows), default=0)
    columns = [[row[n] if n < len(row) else "" for row in rows] for n in range(width)]
    titles = [*header, *[""] * width] if has_header else [""] * width
    entries = _from_columns([(t, c) for t, c in zip(titles, columns, strict=False) if any(c)])
    skipped = start or has_header
    if skipped and not named and 0 not in (index for index, _ in entries):
        raise ValueError(
            f"its line {lines[0][:60]!r} may be a heading or class 0. Remove it, give it an "
            "index, or head the columns 'index' and 'name'"
        )
    return entries


def _from_columns(columns: list[tuple[str, list[str]]]) -> Entries:
    numbers, synsets, words = [], [], []
    for title, cells in columns:
        matches = [match for cell in cells if (match := _WHOLE_NUMBER.fullmatch(cell))]
        if len(matches) == len(cells):
            numbers.append((title, [int(match[1]) for match in matches]))
        elif title and title in _INDEX_HEADERS and not all(map(wnid, cells)):
            stray = next(cell for cell in cells if not _WHOLE_NUMBER.fullmatch(cell))
            raise ValueError(f"its column {title!r} holds {stray[:60]!r}, which is no index")
        elif all(wnid(cell) == cell.lower() for cell in cells):
            synsets = cells
        else:
            words.append((title, cells))
    titled = [cells for usual in _NAME_HEADERS for title, cells in words if title == usual]
    if not titled and len(words) != 1 and (words or not synsets):
        raise ValueError("it isn't clear which column holds the names; head that one 'name'")
    names = titled[0] if titled else words[0][1] if words else [""] * len(synsets)
    if synsets:
        names = [f"{synset} {name}" for synset, name in zip(synsets, names, strict=True)]

    # Other numbers, such as image counts, say nothing about the order.
    indices = [
        values
        for title, values in numbers
        if title in (*_INDEX_HEADERS, *_NAME_HEADERS)
        or len(set(values)) == len(values) >= max(values)
    ]
    if len({tuple(value - min(values) for value in values) for values in indices}) > 1:
        raise ValueError("two of its columns could be the output index; keep only one")
    return list(zip(indices[0] if indices else [None] * len(names), names, strict=True))
