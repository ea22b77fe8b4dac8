"""Which POOD classes are really among the victim's classes, and so aren't out of distribution."""

import re
from collections.abc import Sequence

import numpy as np

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message
from saecli.attacks.settings import AttackSettings
from saecli.common.names import (
    NameIndex,
    find_class,
    is_placeholder,
    name_key,
    short_name,
    synonyms,
    wnid,
)
from saecli.data.dataset import ImageSet

# A compound usually is a kind of its last word. These aren't.
_FALSE_FRIENDS = {
    *("sea lion", "mountain lion", "sea horse", "sea cucumber", "sea slug", "sea cow", "hot dog"),
    *("guinea pig", "prairie dog", "koala bear", "kangaroo bear", "native bear", "cat bear"),
    *("teddy bear", "panda bear", "bear cat", "ant bear", "flying fox", "computer mouse"),
}


def without_overlap(
    pood: ImageSet, labels: Sequence[str], settings: AttackSettings, listener: Listener
) -> tuple[ImageSet, list[str]]:
    reasons = overlapping(pood.class_names, labels, settings.pood_keep, settings.pood_drop)
    usable = pood.select(~np.isin(pood.labels, list(reasons)))
    if not len(usable):
        raise InputError(
            f"Every class of {pood.origin} overlaps the labels. POOD images must come from "
            "other classes than the model's: choose another --pood, such as cifar100."
        )
    names = pood.class_names
    if not (settings.uses_clip and settings.traits.kind == "additive") and (
        len(names) < 2 or any(map(is_placeholder, names))
    ):
        text = (
            f"{pood.origin} doesn't name all its classes, so nothing checks that its images are "
            "out of distribution. They must not be the models' training or test images."
        )
        listener(Message(text, warning=True))
    dropped = [short_name(pood.class_names[position]) for position in reasons]
    if reasons:
        pairs = ", ".join(
            name if name == short_name(label) else f"{name} ({short_name(label)})"
            for name, label in zip(dropped, reasons.values(), strict=True)
        )
        listener(
            Message(
                f"Dropped {len(reasons)} POOD classes that overlap the labels: {pairs}. "
                "Correct the list with --pood-keep and --pood-drop."
            )
        )
    return usable, dropped


def overlapping(
    pood: Sequence[str], labels: Sequence[str], keep: Sequence[str] = (), drop: Sequence[str] = ()
) -> dict[int, str]:
    """By position in `pood`, the classes to drop and the label that each overlaps."""
    kept, dropped = (
        {find_class(name, pood, "the POOD classes") for name in names} for names in (keep, drop)
    )
    if both := kept & dropped:
        raise InputError(f"{pood[both.pop()]!r} is given to both --pood-keep and --pood-drop.")
    reasons = dict.fromkeys(dropped, "--pood-drop")
    index = _LabelIndex(labels)
    for position, name in enumerate(pood):
        if position not in kept and not is_placeholder(name) and (label := index.overlap(name)):
            reasons.setdefault(position, label)
    return dict(sorted(reasons.items()))


class _LabelIndex:
    def __init__(self, labels: Sequence[str]) -> None:
        self.labels, self.ids = labels, NameIndex(labels).ids
        # By kind of key, the key, and whether the label has a WordNet id: the first such label.
        self.first: dict[tuple[str, str, bool], int] = {}
        for position, (label, own_id) in enumerate(zip(labels, self.ids, strict=True)):
            whole, endings = _spellings(label)
            for kind, keys in (("whole", whole), ("ending", endings), ("id", {own_id or ""})):
                for key in keys:
                    self.first.setdefault((kind, key, bool(own_id)), position)

    def overlap(self, name: str) -> str | None:
        """A school bus is a bus, and trucks include pickup trucks. Two ids are only compared."""
        own_id, (whole, endings) = wnid(name), _spellings(name)
        words = [("whole", key) for key in whole | endings]
        words += [("ending", key) for key in _keys(synonyms(name)[0])]
        asked = [(*word, False) for word in words]
        asked += [("id", own_id, True)] if own_id else [(*word, True) for word in words]
        matches = [self.first[key] for key in asked if key in self.first]
        return self.labels[min(matches)] if matches else None


def _spellings(name: str) -> tuple[set[str], set[str]]:
    """Its synonyms, and the nouns that they end in."""
    phrases = [re.split(r"[\s\-]+", phrase.lower()) for phrase in synonyms(name)]
    endings = {
        key
        for words in phrases
        if " ".join(words) not in _FALSE_FRIENDS
        for start in range(1, len(words))
        for key in _keys(" ".join(words[start:]))
    }
    return {key for words in phrases for key in _keys(" ".join(words))}, endings


def _keys(phrase: str) -> set[str]:
    """The phrase, and each singular that it could be a regular plural of."""
    key = name_key(phrase)
    plurals = (r"ies$", "y"), (r"(?<=[a-z]{2}[^su])s$", ""), (r"(?<=[sxh])es$", "")
    return {key, *(re.sub(ending, singular, key) for ending, singular in plurals)}
