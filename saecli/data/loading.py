"""From what a user gives as --dataset or --pood to images."""

from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, ignore
from saecli.data import cifar
from saecli.data.arrays import npz_splits
from saecli.data.dataset import UNLABELLED, ImageSet, Splits, by_class, interleave
from saecli.data.downloads import KNOWN, fetch
from saecli.data.file_tree import FileTree
from saecli.data.folders import IMAGE_SUFFIXES, folder_splits, images_among
from saecli.data.imagenet import SUBSETS, take_subset
from saecli.data.manifests import TABLE_SUFFIXES, has_class_folders, manifest_splits
from saecli.data.names import name_key, require_distinct
from saecli.data.parquet import parquet_splits
from saecli.data.sources import FileSource

HELD_OUT_SHARE = 0.2


def load_images(
    source: str | Path,
    split: Literal["train", "test"] = "test",
    *,
    hold_out: bool = False,
    listener: Listener = ignore,
) -> ImageSet:
    """Load a known name, a path, or `imagenet100:PATH`.

    A source with one split gives all its images. With `hold_out`, a fixed fifth of each
    class is its test split instead, and the rest its training split.
    """
    images, only = _load(source, split, listener)
    if only is None:
        return images
    if hold_out:
        if split == "test":
            listener(Message(f"{source} has one split, so a fifth of each class is the test set."))
        return _part(images, split)
    if split == "test" and only == "train":
        listener(Message(f"{source} has no test split; using its training images.", warning=True))
    elif split == "test" and only == "" and images.class_names:
        listener(Message(f"{source} has no splits, so any training images in it are used too."))
    return images


def held_out(source: str | Path) -> ImageSet | None:
    """The fifth that `hold_out` keeps for testing. None if the source has splits of its own."""
    images, only = _load(source, "test", ignore)
    return None if only is None or len(images) == len({*images.labels}) else _part(images, "test")


def _load(source: str | Path, split: str, listener: Listener) -> tuple[ImageSet, str | None]:
    """The images and, unless the source has both training and test images, its only split."""
    subset, place = _parse(source)
    splits = _splits(place if isinstance(place, Path) else fetch(KNOWN[place], listener))
    training = [name for name in ("train", "") if name in splits]
    testing = [name for name in ("test", "val") if name in splits]
    chosen = (training + testing if split == "train" else testing + training)[0]
    images = splits[chosen]()
    if chosen == "test" and "val" in splits and (images.labels == UNLABELLED).all():
        images = splits["val"]()
    if subset:
        images = take_subset(images, subset)
    require_distinct(images.class_names, images.origin)
    return images, None if training and testing else chosen


def portable(source: str | Path) -> str:
    """The same source, spelled so that it holds from any working directory."""
    subset, place = _parse(source)
    if isinstance(place, str):
        return str(source)
    return f"{subset}:{place.resolve()}" if subset else str(place.resolve())


def anchored(source: str, folder: Path) -> str:
    """A source named in a file in `folder`, spelled as `portable` would. It needn't exist."""
    subset, path = _subset_and_path(source)
    if name_key(source) in KNOWN and not (folder / source).exists():
        return name_key(source)
    return f"{subset}:" * bool(subset) + str((folder / path).resolve())


def default_pood(source: str) -> str | None:
    """For ImageNet-100, ImageNet's other classes."""
    subset, path = _subset_and_path(source)
    return f"imagenet900:{path}" if subset == "imagenet100" else None


def needs_download(source: str) -> bool:
    place = _parse(source)[1]
    return isinstance(place, str) and not KNOWN[place].path.exists()


def _subset_and_path(source: str | Path) -> tuple[str | None, Path]:
    prefix, colon, rest = str(source).partition(":")
    subset = name_key(prefix) if colon and name_key(prefix) in SUBSETS else None
    return subset, Path(rest if subset else source).expanduser()


def _parse(source: str | Path) -> tuple[str | None, Path | str]:
    subset, path = _subset_and_path(source)
    if path.exists():
        return subset, path
    if name_key(str(source)) in KNOWN:
        return None, name_key(str(source))
    raise InputError(
        f"{path} doesn't exist. Give a folder, a zip or CIFAR archive, a parquet file, "
        "imagenet100:FOLDER, or one of the names cifar100, cifar10 and tiny-imagenet."
    )


def _splits(path: Path) -> Splits:
    name = path.name.lower()
    if path.is_file() and not name.endswith(".zip"):
        if name.endswith(".parquet"):
            return parquet_splits(path.parent, [path], partial_ok=True)
        if name.endswith((".tar.gz", ".tgz", ".tar")):
            return cifar.packed_splits(path)
        if name.endswith(".npz"):
            return npz_splits(path)
        if name.endswith(TABLE_SUFFIXES):
            names = (tree := FileTree(path.parent)).names()
            if splits := manifest_splits(tree, names, images_among(names), [path.name]):
                return splits
            raise InputError(
                f"{path} needs a column of the image files beside it, and their labels."
            )
        if name.endswith(IMAGE_SUFFIXES):
            source = FileSource(FileTree(path.parent), [path.name])
            return {"": lambda: ImageSet.of(source, [UNLABELLED], (), str(path))}
        raise InputError(
            f"{path} is not a data set. Give a folder, .zip, .parquet, .npz, .csv or .tar.gz."
        )
    tree = FileTree(path)
    names = tree.names()
    tables = [path / name for name in names if name.lower().endswith(".parquet")]
    if tables := [table for table in tables if table.name != "metadata.parquet"]:
        if tree.zipped:
            raise InputError(f"{path} holds parquet files. Unpack it and name the folder.")
        return parquet_splits(path, tables)
    if cifar.is_cifar([name for name in names if name.count("/") <= 1]):
        return cifar.cifar_splits(path, names, partial(tree.read, limit=cifar.MAX_BATCH_BYTES))
    images = images_among(names)
    # A competition's sample submission holds made-up labels.
    manifests = [
        n for n in names if n.lower().endswith(TABLE_SUFFIXES) and "submi" not in n.lower()
    ]
    if not has_class_folders(images) and (
        splits := manifest_splits(tree, names, images, manifests)
    ):
        return splits
    return folder_splits(tree, names)


def _part(images: ImageSet, split: str) -> ImageSet:
    order = interleave(images.labels, seed=0)
    held = np.zeros(len(images), bool)
    for members in (order[places] for places in by_class(images.labels[order])):
        if len(members) > 1:
            held[members[: max(1, round(HELD_OUT_SHARE * len(members)))]] = True
    if not held.any():
        raise InputError(f"{images.origin} has too few images to hold any out. Add a test folder.")
    return images.select(held if split == "test" else ~held)
