"""What a reader answers, and the account of every file that a user is given."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from posixpath import basename, dirname, splitext
from typing import NamedTuple

from saecli.common.names import name_key
from saecli.data.dataset import ImageSet, split_named_in
from saecli.data.file_tree import images_among

# Files that go with images, and are surely none.
_NOTES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".cls", ".md", ".yaml", ".db", ".ini")


class Loaded(NamedTuple):
    """One split. Files go by their names within the source."""

    images: ImageSet
    layout: str
    used: Collection[str] = ()
    of_any_split: Collection[str] = ()
    columns: Collection[str] = ()  # the titles of those that were read
    warnings: Sequence[str] = ()


# A loader for each of "train", "test", "val", or "" when there are no splits.
Splits = dict[str, Callable[[], Loaded]]


def left_out(loaded: Loaded, names: Sequence[str], hidden: int) -> tuple[str, bool, str, str]:
    """The files that aren't used, by reason; whether any of them could change a figure; one that
    lies among the images, in no known format; and an image in a class's folder, of no split."""
    used, of_any_split, images = {*loaded.used}, {*loaded.of_any_split}, {*images_among(names)}
    homes = {dirname(name) for name in used & images}
    unlisted, unknown = "outside the splits and tables that were read", "in no known image format"
    unread = "whose names speak of splits"
    reasons = defaultdict(list)
    for name in names:
        if name in used or name in of_any_split:
            continue
        if name in images:
            reason = unlisted
        elif homes and ("/" in name or "" in homes) and splitext(name)[1].lower() not in _NOTES:
            reason = unknown
        elif of_any_split <= used and split_named_in(basename(name)):
            reason = unread
        else:
            reason = "that are no images"
        reasons[reason].append(name)
    parts = [f"{len(paths):,} {reason} (such as {paths[0]})" for reason, paths in reasons.items()]
    parts += [f"{hidden:,} hidden"] if hidden else []
    may_matter = bool(reasons.keys() & {unlisted, unknown, unread})
    inside = tuple(f"{home}/" for home in homes)
    classes = {name_key(name) for name in loaded.images.class_names}
    return (
        "; ".join(parts),
        may_matter,
        next((n for n in reasons[unknown] if dirname(n) in homes or n.startswith(inside)), ""),
        next((n for n in reasons[unlisted] if name_key(basename(dirname(n))) in classes), ""),
    )
