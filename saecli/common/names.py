"""Class names: comparing them, reading WordNet ids, and finding the one a user means."""

import difflib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.metadata import distribution
from pathlib import Path

from cil_export.common.errors import InputError

MAX_CLASSES = 10**6
_SYNSET = re.compile(r"(n\d{8})(?:[\s,:;_-]+(.*))?", re.IGNORECASE | re.DOTALL)
_PLACEHOLDER = re.compile(r"(class|label|category|cls|c|id|n)?\d+")


def name_key(name: str) -> str:
    """Case, spaces, hyphens and underscores don't matter."""
    return re.sub(r"[\s_\-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def wnid(name: str) -> str | None:
    match = _SYNSET.fullmatch(name)
    return match[1].lower() if match else None


def synonyms(name: str) -> list[str]:
    """The name as plain words: `n01440764 tench, Tinca tinca` has two."""
    match = _SYNSET.fullmatch(name)
    if match:
        name = match[2] or _wordnet().get(match[1].lower(), name)
    parts = [" ".join(part.replace("_", " ").split()) for part in name.split(",")]
    return [part for part in parts if part] or [name]


def short_name(name: str) -> str:
    """Only WordNet's synonyms are dropped, since other commas may tell two classes apart."""
    is_synset = wnid(name) or ("," in name and name in _lemmas())
    return synonyms(name)[0] if is_synset else name


def is_placeholder(name: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(name_key(synonyms(name)[0])))


def imagenet_table(file: str) -> list[str]:
    # Read as a file, since importing timm would import torch.
    path = Path(str(distribution("timm").locate_file(f"timm/data/_info/{file}")))
    return path.read_text(encoding="utf-8").splitlines()


@cache
def _wordnet() -> dict[str, str]:
    lines = imagenet_table("imagenet_synset_to_lemma.txt")
    return {line[:9]: line[10:] for line in lines}


@cache
def _lemmas() -> frozenset[str]:
    return frozenset(_wordnet().values())


def imagenet_ids(names: Sequence[str]) -> list[str | None] | None:
    """Each name's WordNet id, if this is a list of ImageNet's classes in their usual order.

    The lists in use word many classes differently, and some start with a background class.
    """
    if len(names) not in (1000, 1001):
        return None
    ids, extra = imagenet_table("imagenet_synsets.txt"), len(names) - 1000
    firsts = [name_key(synonyms(name)[0]) for name in names[extra:]]
    words = [[name_key(word) for word in synonyms(synset)] for synset in ids]
    agrees = [first in usual for first, usual in zip(firsts, words, strict=True)]
    if sum(agrees) < 600:
        return None
    # A name that belongs in another place keeps that meaning: its owner may have moved it.
    home = {usual[0]: place for place, usual in enumerate(words)}
    found: list[str | None] = [None] * extra
    for place, first in enumerate(firsts):
        is_moved = not agrees[place] and first in home and firsts[home[first]] != first
        found.append(None if is_moved else ids[place])
    return found


class NameIndex:
    """Looks names up in a list: by WordNet id, else by the whole name, else by its first words."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.ids, self._tables = _indexed(tuple(names))

    def candidates(self, name: str, own_id: str | None = None) -> list[int]:
        own_id = own_id or wnid(name)
        for table, key in zip(self._tables, (own_id, *_name_keys(name)), strict=True):
            places = table.get(key, []) if key else []
            places = [p for p in places if not own_id or self.ids[p] in (None, own_id)]
            if table is self._tables[-1]:  # "apple, rust" is no "apple, scab"
                places = [p for p in places if _may_be_one(name, self.names[p])]
            if places:
                return places
        return []

    def position(self, name: str, own_id: str | None = None) -> int | None:
        places = self.candidates(name, own_id)
        if len(places) > 1:  # ImageNet's Cardigan is a dog, and its cardigan a garment
            word = synonyms(name)[0]
            places = [p for p in places if synonyms(self.names[p])[0] == word] or places
        if len(places) > 1:
            raise InputError(
                f"The class {name!r} is ambiguous: it may be "
                f"{' or '.join(repr(self.names[p]) for p in places)}. "
                "Use distinct names or WordNet ids."
            )
        return places[0] if places else None


def _may_be_one(name: str, other: str) -> bool:
    words, others = ({*map(name_key, synonyms(own))} for own in (name, other))
    return words <= others or others <= words


def _name_keys(name: str) -> tuple[str, str]:
    words = synonyms(name)
    return name_key(",".join(words)), name_key(words[0])


@lru_cache(maxsize=8)
def _indexed(names: tuple[str, ...]) -> tuple[list[str | None], list[dict[str | None, list[int]]]]:
    usual = imagenet_ids(names) or [None] * len(names)
    ids = [wnid(name) or usual_id for name, usual_id in zip(names, usual, strict=True)]
    tables: list[dict[str | None, list[int]]] = [defaultdict(list) for _ in range(3)]
    for position, name in enumerate(names):
        for table, key in zip(tables, (ids[position], *_name_keys(name)), strict=True):
            table[key].append(position)
    return ids, tables


def match_classes(names: Sequence[str], labels: Sequence[str]) -> list[int]:
    """Each name's position among `labels`, or −1. Two names never share a label."""
    index, reverse = NameIndex(labels), NameIndex(names)
    positions = map(index.position, names, reverse.ids)
    # Looking back settles "maillot" against "maillot, tank suit", and refuses real ties.
    return [
        at if at is not None and reverse.position(labels[at], index.ids[at]) == source else -1
        for source, at in enumerate(positions)
    ]


def tell_apart(names: Sequence[str]) -> tuple[str, ...]:
    """ImageNet's repeated names, such as crane, get their WordNet ids."""
    counts, ids = Counter(map(name_key, names)), NameIndex(names).ids
    return tuple(
        f"{synset} {name}" if synset and counts[name_key(name)] > 1 and not wnid(name) else name
        for name, synset in zip(names, ids, strict=True)
    )


def find_class(name: str, names: Sequence[str], where: str = "the labels") -> int:
    """The position of a class that the user typed."""
    position = NameIndex(names).position(name)
    if position is not None:
        return position
    spelled = {name_key(word): short_name(known) for known in names for word in synonyms(known)}
    close = difflib.get_close_matches(name_key(name), spelled, cutoff=0.5)
    if close:
        hint = f"Did you mean {' or '.join(dict.fromkeys(spelled[key] for key in close))}?"
    else:
        hint = f"They are: {listing(names)}."
    raise InputError(f"{name!r} is not among {where}. {hint}")


def require_distinct(names: Sequence[str], origin: object) -> None:
    places: dict[str, list[int]] = defaultdict(list)
    for position, name in enumerate(names):
        places[wnid(name) or name_key(name)].append(position)
    repeats = [f"{names[at[0]]!r} (outputs {at})" for at in places.values() if len(at) > 1]
    if repeats:
        raise InputError(
            f"{origin} names a class more than once: {listing(repeats)}. "
            "Give each its own name, or its WordNet id."
        )


def listing(names: Sequence[str], most: int = 10) -> str:
    shown = ", ".join(short_name(name) for name in names[:most])
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")


def names_with(names: Sequence[str], width: int, added: Sequence[str]) -> tuple[str, ...]:
    """A label list, once a model of `width` outputs has more. Later models' names stay last."""
    return *names[:width], *added, *(name for name in names[width:] if name not in added)
