"""Label lists as people keep them, read into class names in the order of the outputs."""

import ast
import json
import re
import reprlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cil_export.common.errors import InputError, reading
from saecli.common.inputs import read_text
from saecli.common.names import NameIndex, name_key, tell_apart, wnid
from saecli.data.label_tables import INDEX_HEADERS, NAME_HEADERS, Entries, from_records, from_table

_NUMBERED = re.compile(r"""["']?(\d{1,9})["']?(?:\s*[:=.)]\s*|\s+-\s+|\s+)(\D.*|\S.*)""")
_NUMBERED_SYNSET = re.compile(r"(n\d{8})\s+(\d{1,9})\s+(\D.*)")
_TRAILING_NUMBER = re.compile(r"(.*?[^\s:=])(?:\s*[:=]\s*|\s+)(\d{1,9})")
# What may stand before a Python literal: comments, imports, an assignment, a mapping's type.
_PREAMBLE = re.compile(
    r"(\s*(#|from \S+ import |import ).*\n)*\s*(\w+\s*(:[^=\n]+)?=\s*)?"
    r"(?P<mapping>[\w.]*(OrderedDict|dict)(?=\())?"
)
# How a map, a list or a tuple begins. A line such as [unknown] is a name.
_LITERAL = re.compile(r"""\{|\[(?!\w[\w ]*\]\s*\n)|\(\s*(#.*\n\s*)*["'\[{]""")
YAML = re.compile(
    r"^(names|labels|classes|class_names|id2label|label2id):"
    r"\s*(\[|\{|(#.*\s+)*(?<=\s)(- |\S+:))|\A(#.*\s+)*(---\s*$|- \S)",
    re.MULTILINE,
)
MAP_KEYS = (
    *("id2label", "label2id", "idxtoclass", "classtoidx", "idx2label", "classindices"),
    *NAME_HEADERS,
)
# Headings that are as likely to be a class, and classes that a model may have no output for.
_HEADING_OR_CLASS = ("object", "species", "description")
_PADDING = ("background", "dummy", "???")


class Clues(NamedTuple):
    """What tells a list's readings apart. Only an ambiguous list asks for the outputs."""

    outputs: Callable[[], int | None] = lambda: None  # of the widest model
    classes: Sequence[str] = ()  # the data set's

    def shown(self, names: Sequence[str]) -> int:
        """How many of these names the data set has."""
        index = NameIndex(self.classes)
        return sum(bool(index.candidates(name)) for name in names)


def read_labels(path: str | Path, clues: Clues | None = None) -> tuple[str, ...]:
    """Read a name per line, `index name` lines, a table, JSON, YAML or a Python literal."""
    return parse_labels(read_text(Path(path), "a label list"), path, clues)


def numbered_labels(text: str, origin: object) -> dict[int, str]:
    """By the list's own indices, which may start at 1."""
    names = parse_labels(text, origin)
    return dict(enumerate(names, min(index or 0 for index, _ in _parse(text, Clues()))))


def _parse(text: str, clues: Clues) -> Entries:
    content = _structured(text.strip())
    return _from_lines(text.strip(), clues) if content is None else _entries(content)


def parse_labels(text: str, origin: object, clues: Clues | None = None) -> tuple[str, ...]:
    with reading(origin, "a label list"):
        names = _in_order(_parse(text, clues or Clues()))
    if len(names) < 2:
        raise InputError(
            f"{origin} names {len(names)} of the two or more classes needed, one a line."
        )
    return tell_apart(names)


def names_in(content: object) -> tuple[str, ...]:
    """From a list, or a map between indices and names."""
    return _in_order(_entries(content))


def _in_order(entries: Entries) -> tuple[str, ...]:
    indices = [index for index, _ in entries if index is not None]
    if indices:
        first = min(*indices, 1)
        missing = sorted(set(range(first, first + len(entries))) - set(indices))
        if missing:
            raise ValueError(f"its indices must run without gap or repeat, and lack {missing[0]}")
        entries = sorted(entries)
    names = tuple(" ".join(name.split()) for _, name in entries)
    if "" in names:
        raise ValueError(f"output {names.index('')} has no name")
    return names


def _structured(text: str) -> object:
    """None for plain lines."""
    preamble = _PREAMBLE.match(text)
    assert preamble  # all its parts are optional
    code = text[preamble.end() :]
    if not _LITERAL.match(code):
        return _from_yaml(text) if YAML.search(text) else None
    with suppress(json.JSONDecodeError):
        return json.loads(code)
    try:
        content = ast.literal_eval(code)
    except (ValueError, SyntaxError):
        if "'" in code or '"' in code:
            raise
        return _from_yaml(code)  # the names aren't quoted
    return dict(content) if preamble["mapping"] else content


def _from_yaml(text: str) -> object:
    import yaml

    return yaml.load(text, yaml.BaseLoader)  # all is text, so that "no" stays a name


def _entries(content: object) -> Entries:
    if isinstance(content, list | tuple):
        if content and all(isinstance(item, dict) for item in content):
            return from_records(content)
        if all(type(item) is int for item in content):
            return [(None, str(item)) for item in content]
        return [_entry(item) for item in content]
    if not isinstance(content, dict):
        raise ValueError("it is neither a list of names nor a map between indices and names")
    content = {str(key).strip(): value for key, value in content.items()}
    by_key = {name_key(key): value for key, value in content.items()}
    for key in MAP_KEYS:
        if isinstance(by_key.get(key), list | dict):
            return _entries(by_key[key])
    # Where both sides are numbers, the names are the ones that are text.
    if all(map(str.isdecimal, content)) and any(type(name) is not int for name in content.values()):
        return [(int(index), _entry(name)[1]) for index, name in content.items()]
    if all(str(index).isdecimal() for index in content.values()):
        return [(int(index), name) for name, index in content.items()]
    if all(map(wnid, content)):
        return [_entry([synset, words]) for synset, words in content.items()]
    raise ValueError("it is neither a list of names nor a map between indices and names")


def _entry(value: object) -> tuple[int | None, str]:
    match value:
        case str():
            return None, value
        case [str(synset), str(words)] if wnid(synset):  # Keras's imagenet_class_index.json
            return None, f"{synset} {words}"
        case [int(index), str(name)] | [str(name), int(index)]:
            return index, name
        case {"name": str(name)} | {"label": str(name)}:
            return None, name
    raise ValueError(f"{reprlib.repr(value)} is not a class name")


def _from_lines(text: str, clues: Clues) -> Entries:
    lines = [line.rstrip(" ") for line in text.splitlines() if line.strip()]
    lines = [line for line in lines if line.strip(' \t,;"\xa0') or line in clues.classes]
    is_comment = re.compile(r"\s*(#(?![,;\t\d])|sep=.$)").match
    lines = [line for line in lines if not is_comment(line) or clues.shown([line.strip()])]
    for line in lines:
        if line.lstrip().startswith(("```", "{", '["', "['", "[{", "item {", "|")):
            raise ValueError(f"it mixes plain lines with {line[:30]!r}; keep only the list itself")
    if len(lines) == 1:
        lines = re.split(r"[,;\t]", lines[0].strip(" ,;"))
    if lines and name_key(lines[0]) in INDEX_HEADERS[1:] and not clues.shown(lines[:1]):
        rest = {name_key(line) for line in lines[1:]}
        if rest and all(line.isdecimal() or line in NAME_HEADERS for line in rest):
            raise ValueError("it has a heading, and no class names")
    for delimiter in "\t;|,":
        entries = from_table(lines, delimiter)
        if entries is not None:
            return entries
    names = [_unquote(line.strip(" \t,;")) or line for line in lines]
    if len(names) > 1 and _starts_with_heading(names, clues):
        names = names[1:]
    if sum(bool(wnid(name)) for name in names) > len(names) / 2 and not all(map(wnid, names)):
        stray = next(name for name in names if not wnid(name))
        raise ValueError(f"the line {stray[:60]!r} has no WordNet id, unlike the others")
    names = [_NUMBERED_SYNSET.sub(r"\2 \1 \3", name) for name in names]
    plain: Entries = [(None, name) for name in names]
    return _indexed(names, clues) or _indexed_at_end(names, clues) or plain


def _starts_with_heading(lines: list[str], clues: Clues) -> bool:
    first, rest = name_key(lines[0]), lines[1:]
    if clues.shown(lines[:1]):
        return False
    words = [name_key(word) for word in lines[0].rstrip(":").split()]
    is_usual = {*words} <= {*NAME_HEADERS, *INDEX_HEADERS} and bool({*words} & {*NAME_HEADERS})
    is_stranger = clues.shown(rest) == len(rest)  # the only line that the data set lacks
    if not (is_usual or is_stranger or first in _PADDING):
        return False
    outputs = clues.outputs()
    if is_usual and all(map(_NUMBERED.fullmatch, rest)):
        return True
    if outputs == len(lines):
        return False
    if is_usual and (first not in _HEADING_OR_CLASS or outputs == len(rest) or is_stranger):
        return True
    # A list may go on past the outputs, so fewer of them settle nothing.
    may_go_on = first not in _PADDING and 0 < (outputs or 0) < len(rest)
    if not is_usual and outputs != len(rest) and not may_go_on:
        return False
    if first in _PADDING and len(rest) == 1000:
        return True
    if first in _PADDING and not is_stranger:
        return False
    raise ValueError(
        f"its first line, {lines[0][:60]!r}, may be a heading or the first class, and the models' "
        "outputs don't settle it. Remove it, or number the lines from 0"
    )


def _indexed(lines: list[str], clues: Clues) -> Entries | None:
    """None if any numbers are part of the names, as in "50 mph"."""
    matches = [match for match in map(_NUMBERED.fullmatch, lines) if match]
    entries: Entries = [(int(match[1]), _unquote(match[2])) for match in matches]
    indices, names = [int(match[1]) for match in matches], [name for _, name in entries]
    as_names, as_indices = clues.shown([match[0] for match in matches]), clues.shown(names)
    repeats = len({name_key(name).rstrip("s") for name in names}) <= 0.9 * len(names)
    if as_names > as_indices or (as_names == as_indices and repeats) or len(entries) < 2:
        return None
    if len(entries) < len(lines):
        if indices[:2] in ([0, 1], [1, 2]):
            stray = next(line for line in lines if not _NUMBERED.fullmatch(line))
            raise ValueError(f"the line {stray[:60]!r} has no index, unlike the others")
        return None
    is_run = min(indices) <= 1 and max(indices) < 2 * len(indices)
    return entries if is_run or as_indices > as_names else None


def _indexed_at_end(lines: list[str], clues: Clues) -> Entries | None:
    """As in "ant 0". In "grade 1" the number is part of the name."""
    matches = [match for match in map(_TRAILING_NUMBER.fullmatch, lines) if match]
    indices = sorted(int(match[2]) for match in matches)
    names = [_unquote(match[1]) for match in matches]
    first = min(indices, default=0) if clues.shown(names) else 0
    is_run = first <= 1 and indices == [*range(first, first + len(lines))]
    if not is_run or len({*names}) < len(names) or clues.shown(lines) > clues.shown(names):
        return None
    return [(int(match[2]), name) for match, name in zip(matches, names, strict=True)]


def _unquote(name: str) -> str:
    is_quoted = len(name) > 1 and name[0] == name[-1] and name[0] in "\"'"
    return name[1:-1] if is_quoted and not re.match(r".\d+.\s*:", name) else name
