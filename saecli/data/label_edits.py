"""Adding names to a label list in its own form, which a team's programs may rely on."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from cil_export.common.errors import InputError
from saecli.common.names import name_key
from saecli.data.label_files import MAP_KEYS, YAML, names_in, parse_labels

_COUNT = r"nc|num_?classes|num_?labels"  # keys that hold how many there are

Names = tuple[str, ...]


def with_names(text: str, old: Sequence[str], new: Sequence[str]) -> str | None:
    """`text` lists the `old` names. None unless the result reads back as the `new` ones."""
    for edit in _in_json, _in_text:
        with suppress(ValueError, InputError):
            edited = edit(text, tuple(old), tuple(new))
            if parse_labels(edited, "") == tuple(new):
                return edited
    return None


def _in_json(text: str, old: Names, new: Names) -> str:
    """Every map between those names and their indices changes, as id2label and label2id must."""

    def edited(key: str, value: Any) -> Any:
        if re.fullmatch(_COUNT, key) and value == len(old):
            return len(new)
        if value == list(old) and name_key(key) in ("", *MAP_KEYS):
            return list(new)
        if not isinstance(value, dict):
            return value
        with suppress(ValueError, TypeError):
            if len(value) == len(old) and names_in(value) == old:
                if old[0] in value.values():
                    indices = enumerate(new, min(map(int, value)))
                    return value | {str(index): name for index, name in indices}
                if old[0] in value:
                    kind, indices = type(value[old[0]]), enumerate(new, int(value[old[0]]))
                    return value | {name: kind(index) for index, name in indices}
        return {inner: edited(inner, own) for inner, own in value.items()}

    indent = re.match(r".\r?\n([ \t]*)", text)
    content = edited("", json.loads(text))
    dumped = json.dumps(content, indent=indent and indent[1], ensure_ascii=text.isascii())
    return dumped + text[len(text.rstrip()) :]


def _in_text(text: str, old: Names, new: Names) -> str:
    moved = [place for place, name in enumerate(old) if new[place] != name]
    if moved:  # a list that goes on past the outputs may need another order
        text = _reordered(text, old, new[: len(old)], min(moved[0], len(old) - 2))
    for count in range(len(old), len(new)):
        text = _extended(text, new[:count], new[count])
    if YAML.search(text):
        import yaml

        with suppress(yaml.YAMLError):  # unquoted, the team's own reader takes "no" for False
            if not all(name in str(yaml.safe_load(text)) for name in new[len(old) :]):
                raise ValueError
    return re.sub(rf"(?m)^(({_COUNT}) *[:=] *){len(old)}\b", rf"\g<1>{len(new)}", text)


def _reordered(text: str, old: Names, new: Names, first: int) -> str:
    def edit(run: re.Match[str], tail: str) -> str:
        gaps = [*run.groups(), ""]
        return "".join(name + gap for name, gap in zip(new[first:], gaps, strict=True)) + tail

    return _edited(text, old, first, edit, new)


def _extended(text: str, names: Names, name: str) -> str:
    """What stands between the last two names is repeated, with each index one higher."""
    index = _index(len(names) - 2)

    def raised(part: str) -> str:
        return re.sub(index, lambda match: str(int(match[0]) + 1), part)

    def edit(pair: re.Match[str], tail: str) -> str:
        trailing = re.match(rf"[^\w\n]*{index}", tail)  # as in "dog": 3
        if trailing:
            tail = raised(trailing[0]) + tail[trailing.end() :]
        return pair[0] + raised(pair[1]) + name + tail

    return _edited(text, names, len(names) - 2, edit, (*names, name))


def _edited(
    text: str, names: Names, first: int, edit: Callable[[re.Match[str], str], str], wanted: Names
) -> str:
    """Where the names from `first` on stand in a row: in the list that is read, and in any map.

    Between two names there may only be indices, keys and punctuation. Anything else is a fact about
    a class, which we can neither give for a new one nor move.
    """
    pattern = _whole(names[first])
    for place in range(first, len(names) - 1):
        pattern += rf"""((?:\W|{_index(place)}|\w+(?=["']?:))+?){_whole(names[place + 1])}"""
    runs = [*re.finditer(pattern, text)]
    for read in runs:
        edited = text
        for run in reversed(runs):
            if run is read or re.search(r"\d", run[1]):
                edited = edited[: run.start()] + edit(run, edited[run.end() :])
        with suppress(InputError):
            if parse_labels(edited, "") == wanted:
                return edited
    raise ValueError


def _whole(name: str) -> str:
    return rf"(?<![\w-]){re.escape(name)}(?![\w-])"


def _index(place: int) -> str:
    """That of the name in this place or the next, counted from 0 or 1."""
    return rf"\b(?:{place}|{place + 1}|{place + 2})(?!\w)"
