"""Adding names to a label list in its own form, which a team's programs may rely on."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from cil_export.common.errors import InputError
from saecli.data.label_files import names_in, parse_labels

_COUNT = r"nc|num_?classes|num_?labels"  # keys that hold how many there are


def with_names(text: str, old: Sequence[str], new: Sequence[str]) -> str | None:
    """`text` lists the `old` names. None unless the result reads back as the `new` ones."""
    renamed = {name: other for name, other in zip(old, new, strict=False) if name != other}
    if renamed:  # a list that goes on past the outputs may need another order
        pattern = "|".join(map(_whole, sorted(renamed, key=len, reverse=True)))
        text = re.sub(pattern, lambda match: renamed[match[0]], text)
    for extend in _in_json, _in_text:
        with suppress(ValueError, InputError):
            extended = text
            for count in range(len(old), len(new)):
                extended = extend(extended, tuple(new[:count]), new[count])
            if parse_labels(extended, "") == tuple(new):
                return extended
    return None


def _whole(name: str) -> str:
    return rf"(?<![\w-]){re.escape(name)}(?![\w-])"


def _in_json(text: str, names: tuple[str, ...], name: str) -> str:
    """Every list or map of those names gets it, as id2label and label2id both must."""

    def extended(key: str, value: Any) -> Any:
        if re.fullmatch(_COUNT, key) and value == len(names):
            return value + 1
        if value == list(names):
            return [*value, name]
        if not isinstance(value, dict):
            return value
        with suppress(ValueError, TypeError):
            if len(value) == len(names) and names_in(value) == names:
                if names[-1] in value.values():
                    return value | {str(max(map(int, value)) + 1): name}
                if names[-1] in value:
                    return value | {name: type(value[names[-1]])(int(value[names[-1]]) + 1)}
        return {inner: extended(inner, own) for inner, own in value.items()}

    indent = re.match(r".\r?\n([ \t]*)", text)
    content = extended("", json.loads(text))
    dumped = json.dumps(content, indent=indent and indent[1], ensure_ascii=text.isascii())
    return dumped + text[len(text.rstrip()) :]


def _in_text(text: str, names: tuple[str, ...], name: str) -> str:
    """What stands between the last two names is repeated, with each index one higher."""
    index = rf"\b({len(names) - 2}|{len(names) - 1}|{len(names)})(?!\w)"
    # Any other word or number there is a fact about a class, which we can't give for the new one.
    between = rf"""(?:\W|{index}|\w+(?=["']?:))+?"""
    pairs = [*re.finditer(rf"{_whole(names[-2])}({between}){_whole(names[-1])}", text)]
    if not pairs:
        raise ValueError

    def raised(part: str) -> str:
        return re.sub(index, lambda match: str(int(match[0]) + 1), part)

    for pair in reversed(pairs):
        tail = text[pair.end() :]
        trailing = re.match(rf"[^\w\n]*{index}", tail)  # as in "dog": 3
        if trailing:
            tail = raised(trailing[0]) + tail[trailing.end() :]
        text = text[: pair.end()] + raised(pair[1]) + name + tail
    return re.sub(rf"(?m)^(({_COUNT}) *[:=] *){len(names)}\b", rf"\g<1>{len(names) + 1}", text)
