"""From what a user gives as --dataset or --pood to images."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Literal

import numpy as np

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, ignore
from saecli.common.names import imagenet_table, name_key, require_distinct, wnid
from saecli.data.account import Loaded, Splits, left_out
from saecli.data.arrays import MAX_BATCH_BYTES, cifar_splits, is_cifar, npz_splits, packed_splits
from saecli.data.dataset import UNLABELLED, ImageSet, by_class, image_hashes, interleave
from saecli.data.downloads import KNOWN, fetch
from saecli.data.file_tree import FileTree, images_among
from saecli.data.manifests import labelled_files
from saecli.data.sources import FileSource
from saecli.data.tables import TABLE_SUFFIXES, Hints

HELD_OUT_SHARE, HASHED_SIZE = 0.2, (16, 16)
SUBSETS = ("imagenet100", "imagenet900")


def load_images(
    source: str | Path,
    split: Literal["train", "test"] = "test",
    *,
    hold_out: bool | str = False,
    listener: Listener = ignore,
    model_classes: Callable[[], Sequence[str]] = tuple,
) -> ImageSet:
    """Load a known name, a path, `PATH#COLUMN` or `imagenet100:PATH`.

    A source with one split gives all its images. With `hold_out`, about a fifth is its test split
    instead, and the rest its training split. A run gives the fingerprint of the fifth that it had.
    `model_classes` gives the names by which a table's column of classes is known. It is called
    only if there is a table.
    """
    images, only = _load(source, split, bool(hold_out), listener, model_classes)
    if only is None:
        return images
    is_test = only in ("test", "val")
    if hold_out:
        if split == "test":
            listener(Message(f"{source} has one split, so about a fifth of it is the test set."))
        is_held = _held(images, hold_out)
        if is_held.all() or not is_held.any():
            raise InputError(f"{source} has too few images to hold some out. Add a test folder.")
        if split == "train":
            return images.select(~is_held)
        return replace(images.select(is_held), part="fifth of the tests" if is_test else "fifth")
    if split == "test" and only == "train":
        text = f"{source} has no test images with labels, so its training images are used."
        listener(Message(text, warning=True))
    elif split == "test" and only == "" and images.class_names:
        listener(Message(f"{source} has no splits, so any training images in it are used too."))
    return images if is_test else replace(images, part="unsplit")


def fifth_of(images: ImageSet) -> ImageSet:
    """The part of a whole data set that `hold_out` would keep for testing."""
    return replace(images.select(_held(images, None)), part="fifth")


def held_out(source: str | Path, remembered: str | None = None) -> ImageSet | None:
    """The fifth that `hold_out` keeps for testing. None if the source has splits of its own."""
    images, only = _load(source, "test", True, ignore, tuple)
    if only is None or len(images) == len({*images.labels}):
        return None
    return images.select(_held(images, remembered))


def _load(
    source: str | Path,
    split: str,
    hold_out: bool,
    listener: Listener,
    classes: Callable[[], Sequence[str]],
) -> tuple[ImageSet, str | None]:
    """The images and, unless the source has both training and test images, its only split."""
    subset, place, columns = _parse(source)
    path = place if isinstance(place, Path) else fetch(KNOWN[place], listener)
    hints = Hints(str(source).removesuffix(_suffix(columns)), columns, cache(classes))
    splits, names, hidden = _splits(path, hints)
    splits = {name: cache(load) for name, load in splits.items()}
    training = [name for name in ("train", "") if name in splits]
    testing = [name for name in ("test", "val") if name in splits]
    if split == "test" or hold_out:
        # Competitions publish their test images without labels. Nothing can be tested on those.
        labelled = next((name for name in testing + training if _has_labels(splits[name]())), None)
        if labelled is not None:
            testing = [labelled] if labelled in testing else []
    chosen = (training + testing if split == "train" else testing + training)[0]
    loaded = splits[chosen]()
    for column in columns:
        if name_key(column) not in map(name_key, loaded.columns):
            raise InputError(f"{path} has no column {column!r} to read. It holds {loaded.layout}.")
    images = take_subset(loaded.images, subset) if subset else loaded.images
    require_distinct(images.class_names, images.origin)

    counts = f"{len(images):,} images of {len(images.class_names):,} classes"
    which = f"the {chosen} split" if chosen else "no splits"
    listener(Message(f"Read {source}: {loaded.layout}; {which}; {counts}."))
    warnings = [*loaded.warnings]
    unused, may_matter, unread, stray = left_out(loaded, names, hidden)
    # Whoever names one split's table knows that there are other images.
    if may_matter and not (chosen and path.suffix.lower() in TABLE_SUFFIXES):
        warnings.append(f"Files of {source} that are left out: {unused}.")
        unread = unread or stray
    elif unused:
        listener(Message(f"Files of {source} that are left out: {unused}."))
    for warning in warnings:
        listener(Message(warning, warning=True))
    images = replace(images, warnings=tuple(warnings), unread=unread)
    return images, None if training and testing else chosen


def _has_labels(loaded: Loaded) -> bool:
    return bool((loaded.images.labels != UNLABELLED).any())


def portable(source: str | Path) -> str:
    """The same source, spelled so that it holds from any working directory."""
    subset, place, columns = _parse(source)
    if isinstance(place, str):
        return str(source)
    return _spelled(subset, place) + _suffix(columns)


def anchored(source: str, folder: Path) -> str:
    """A source named in a file in `folder`, spelled as `portable` would. It needn't exist."""
    subset, path = _subset_and_path(source)
    if name_key(source) in KNOWN and not (folder / source).exists():
        return name_key(source)
    return _spelled(subset, folder / path)


def _spelled(subset: str | None, path: Path) -> str:
    return f"{subset}:{path.resolve()}" if subset else str(path.resolve())


def default_pood(source: str) -> str | None:
    """For ImageNet-100, ImageNet's other classes."""
    subset, path = _subset_and_path(source)
    return f"imagenet900:{path}" if subset == "imagenet100" else None


def _subset_and_path(source: str | Path) -> tuple[str | None, Path]:
    prefix, colon, rest = str(source).partition(":")
    subset = name_key(prefix) if colon and name_key(prefix) in SUBSETS else None
    return subset, Path(rest if subset else source).expanduser()


def _parse(source: str | Path) -> tuple[str | None, Path | str, list[str]]:
    """The subset, the path or known name, and the chosen columns."""
    subset, path = _subset_and_path(source)
    parts = str(path).split("#")
    for count in range(len(parts), 0, -1):  # a file's own name may have a # too
        place = Path("#".join(parts[:count]))
        if parts[0] and place.exists():
            return subset, place, parts[count:]
    if name_key(str(source)) in KNOWN:
        return None, name_key(str(source)), []
    raise InputError(
        f"{path} doesn't exist. Give a folder, a zip or CIFAR archive, a parquet file, "
        "imagenet100:FOLDER, or one of the names cifar100, cifar10 and tiny-imagenet."
    )


def _suffix(columns: Sequence[str]) -> str:
    return "".join(f"#{title}" for title in columns)


def _splits(path: Path, hints: Hints) -> tuple[Splits, list[str], int]:
    """Also the files to account for, and how many more are hidden."""
    name = path.name.lower()
    if path.is_file() and not name.endswith(".zip"):
        tree = FileTree(path.parent)
        if name.endswith(".parquet"):
            from saecli.data.parquet import holds_images, parquet_splits  # pyarrow is large

            if holds_images(path) is not False:
                return parquet_splits(path.parent, [path.name], hints, partial_ok=True), [], 0
        if name.endswith((".tar.gz", ".tgz", ".tar")):
            return packed_splits(path), [], 0
        if name.endswith(".npz"):
            return npz_splits(path), [], 0
        if name.endswith(TABLE_SUFFIXES):
            names = tree.names()
            return labelled_files(tree, names, hints, path.name).loaders(tree), names, tree.hidden
        if images_among([name]):
            image = ImageSet.of(FileSource(tree, [path.name]), [UNLABELLED], (), str(path))
            return {"": lambda: Loaded(image, "one image")}, [], 0
        raise InputError(
            f"{path} is not a data set. Give a folder, .zip, .parquet, .npz, a table or .tar.gz."
        )
    tree = FileTree(path)
    names = tree.names()
    return _tree_splits(tree, names, hints), names, tree.hidden


def _tree_splits(tree: FileTree, names: list[str], hints: Hints) -> Splits:
    parquets = [name for name in names if name.lower().endswith(".parquet")]
    if parquets:
        from saecli.data.parquet import holds_images, parquet_splits

        holding = {name: holds_images(tree.root / name) for name in parquets}
        if any(holding.values()) or not images_among(names):
            if tree.zipped:
                raise InputError(f"{tree.root} holds parquet files. Unpack it and name the folder.")
            shards = [name for name in parquets if holding[name] is not False]
            return parquet_splits(tree.root, shards or parquets, hints)
    if is_cifar([name for name in names if name.count("/") <= 1]):
        return cifar_splits(tree.root, names, partial(tree.read, limit=MAX_BATCH_BYTES))
    return labelled_files(tree, names, hints).loaders(tree)


def _held(images: ImageSet, remembered: object) -> np.ndarray:
    """An image's side depends on its own pixels alone, so it stays there as the data set grows."""
    if isinstance(remembered, str):  # a run of 0.2.3 or earlier drew a fifth of each class
        order, held = interleave(images.labels, seed=0), np.zeros(len(images), bool)
        for members in (order[places] for places in by_class(images.labels[order])):
            if len(members) > 1:
                held[members[: max(1, round(HELD_OUT_SHARE * len(members)))]] = True
        if images.select(held).is_known_as(remembered):
            return held
    lots = np.array([int.from_bytes(own[:4]) / 2**32 for own in image_hashes(images, HASHED_SIZE)])
    held = lots < HELD_OUT_SHARE
    # A small class may draw none. Its lowest lot can only ever give way to a new image's.
    for members in by_class(images.labels):
        held[members[lots[members].argmin()]] = len(members) > 1
    return held


def subset_wnids(subset: str) -> list[str]:
    wnids = sorted(imagenet_table("imagenet_synsets.txt"))
    order = np.random.RandomState(1993).permutation(len(wnids))
    return [wnids[index] for index in (order[:100] if subset == "imagenet100" else order[100:])]


def take_subset(images: ImageSet, subset: str) -> ImageSet:
    wanted = set(subset_wnids(subset))
    kept = [label for label, name in enumerate(images.class_names) if wnid(name) in wanted]
    if not kept:
        raise InputError(
            f"{images.origin} has none of {subset}'s classes. It needs train/ and val/, "
            "each with one folder per WordNet id, such as n01729322."
        )
    relabel = np.full(len(images.class_names) + 1, UNLABELLED)
    relabel[kept] = range(len(kept))
    renamed = replace(
        images,
        labels=relabel[images.labels],
        class_names=tuple(images.class_names[label] for label in kept),
        origin=f"{subset}:{images.origin}",
    )
    return renamed.select(renamed.labels != UNLABELLED)
