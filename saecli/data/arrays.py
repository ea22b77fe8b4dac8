"""Data sets that are kept as arrays: NumPy's .npz, and CIFAR's python archives."""

import io
import math
import pickle
import re
import tarfile
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np

from cil_export.common.errors import InputError, reading
from saecli.common.inputs import MIB
from saecli.common.names import MAX_CLASSES
from saecli.data.account import Loaded, Splits
from saecli.data.dataset import ImageSet, numbered, split_named_in
from saecli.data.sources import ArraySource

MAX_ARRAY_BYTES = 1024 * MIB
_ROLES = {
    "class names": r"(class|label|target)_?names|classes|names|categories",
    "labels": r"(.*_)?(y|labels?|targets?)(_.*)?|arr_1",
    "images": r"(.*_)?(x|images?|imgs?|data|pixels)(_.*)?|arr_0",
}
_LAYOUT = "It needs `images` and `labels`, and `class_names` if the labels are numbers."
# By the file that holds the class names: the batches of each split.
_CIFAR_LAYOUTS = {
    "meta": {"train": ["train"], "test": ["test"]},
    "batches.meta": {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]},
}
MAX_BATCH_BYTES = 2**30

_ARRAY_PARTS = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
    ("_codecs", "encode"),
}


def read_array(file: IO[bytes], limit: int) -> np.ndarray:
    """The declared size is checked before any of it is allocated."""
    formats = np.lib.format
    is_first = formats.read_magic(file) == (1, 0)
    read_header = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if math.prod(shape) * dtype.itemsize > limit:
        raise ValueError(
            f"its array of shape {list(shape)} is beyond the limit, {limit // MIB} MiB"
        )
    if dtype.hasobject:
        raise ValueError("Object arrays are pickled; save text with dtype=str")
    file.seek(0)
    return formats.read_array(file, allow_pickle=False)


def npz_splits(path: Path) -> Splits:
    members: dict[str, dict[str, str]] = defaultdict(dict)  # by split, then by role
    with reading(path, "a data set", _LAYOUT), zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            key = re.sub(r"(train|test|val(?:id)?)", r"_\1_", member[:-4].lower()).strip("_")
            role = next((role for role, usual in _ROLES.items() if re.fullmatch(usual, key)), None)
            if role:
                earlier = members[split_named_in(key)].setdefault(role, member)
                if earlier != member:
                    raise ValueError(f"both {earlier} and {member} may be its {role}")
        splits = [split for split in members if "images" in members[split]]
        if not splits:
            raise ValueError(f"none of its arrays is called images or x: {archive.namelist()[:9]}")
    common = {role: member for role, member in members[""].items() if role == "class names"}
    return {split: partial(_read, path, members[split] | common) for split in splits}


def _read(path: Path, members: dict[str, str]) -> Loaded:
    with reading(path, "a data set", _LAYOUT), zipfile.ZipFile(path) as archive:
        arrays = {r: read_array(archive.open(members[r]), MAX_ARRAY_BYTES) for r in members}
        pixels = _pixels(arrays["images"])
        labels = arrays.get("labels", np.full(len(pixels), -1))
        if len(labels) != len(pixels):
            raise ValueError(f"it has {len(pixels):,} images and {len(labels):,} labels")
        names = arrays.get("class names", np.empty(0)).astype(str).ravel().tolist()
        images = ImageSet.of(ArraySource(pixels), *_labels(labels, names), str(path))
    return Loaded(images, f"the arrays {', '.join(member[:-4] for member in members.values())}")


def _pixels(images: np.ndarray) -> np.ndarray:
    images = images[..., None] if images.ndim == 3 else images
    if images.ndim != 4 or not {images.shape[1], images.shape[3]} & {1, 3, 4}:
        raise ValueError(f"its images have shape {list(images.shape)}, not [N,H,W,3] or [N,3,H,W]")
    images = images if images.shape[3] in (1, 3, 4) else images.transpose(0, 2, 3, 1)
    if images.dtype != np.uint8 or images.max(initial=0) == 1:
        low, high = images.min(), images.max()
        white = 1 if high <= 1 else 255
        if not (low >= 0 and high <= white) or (white > 1 and high < 16):
            raise ValueError(
                f"its pixels run from {low:g} to {high:g}; store them before any normalisation, "
                "in [0,1] or in [0,255]"
            )
        images = np.stack([np.rint(image * (255 / white)).astype(np.uint8) for image in images])
    return np.broadcast_to(images[..., :3], (*images.shape[:3], 3))


def _labels(labels: np.ndarray, names: list[str]) -> tuple[list[int], list[str]]:
    rows = labels.reshape(len(labels), -1)
    if rows.shape[1] > 1:
        if not ((rows == 1).sum(1) == 1).all():
            raise ValueError("its labels are neither one for each image nor one-hot")
        rows = (rows == 1).argmax(1)[:, None]
    if rows.dtype.kind in "SU":
        return numbered([name.strip() for name in rows[:, 0].astype(str).tolist()])
    if (rows % 1).any() or rows.max() >= MAX_CLASSES:
        raise ValueError(f"its labels aren't whole numbers below {MAX_CLASSES:,}")
    return rows[:, 0].astype(int).tolist(), names or [*map(str, range(int(rows.max()) + 1))]


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in _ARRAY_PARTS:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which CIFAR never does")
        return super().find_class(module, name)


def is_cifar(names: Collection[str]) -> bool:
    return any(PurePosixPath(name).name in _CIFAR_LAYOUTS for name in names)


def packed_splits(path: Path) -> Splits:
    def read(name: str) -> bytes:
        with tarfile.open(path) as archive:
            member = next(member for member in archive if member.name == name)
            if member.size > MAX_BATCH_BYTES:
                raise ValueError(f"{name} is larger than {MAX_BATCH_BYTES >> 30} GiB")
            file = archive.extractfile(member)
            return file.read() if file else b""

    with reading(path, "a CIFAR archive", "Download it again."), tarfile.open(path) as archive:
        names = archive.getnames()
    if not is_cifar(names):
        raise InputError(f"{path} is not CIFAR's python archive. Unpack it and name the folder.")
    return cifar_splits(path, names, read)


def cifar_splits(root: Path, names: Collection[str], read: Callable[[str], bytes]) -> Splits:
    metas = [path for path in map(PurePosixPath, names) if path.name in _CIFAR_LAYOUTS]
    if len(metas) > 1:
        raise InputError(f"{root} holds several CIFAR sets. Name the folder of one.")
    stored, layout = {PurePosixPath(name): name for name in names}, _CIFAR_LAYOUTS[metas[0].name]

    def unpickle(file: str) -> dict[str, Any]:
        path = metas[0].with_name(file)
        if path not in stored:
            raise ValueError(f"its file {file} is missing")
        content = _ArraysOnly(io.BytesIO(read(stored[path])), encoding="bytes").load()
        return {_text(key): value for key, value in content.items()}

    def with_meta(files: list[str]) -> list[str]:
        return [str(metas[0].with_name(file)) for file in (metas[0].name, *files)]

    def load(files: list[str]) -> Loaded:
        with reading(root, "a CIFAR archive", "Download it again."):
            meta, batches = unpickle(metas[0].name), [unpickle(file) for file in files]
            fine = "fine_" if "fine_label_names" in meta else ""
            planes = np.concatenate([batch["data"] for batch in batches])
            labels = np.concatenate([batch[f"{fine}labels"] for batch in batches])
            pixels = planes.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1)
            source = ArraySource(np.ascontiguousarray(pixels, np.uint8))
            classes = [*map(_text, meta[f"{fine}label_names"])]
            images = ImageSet.of(source, labels, classes, str(root))
        every = with_meta([*layout["train"], *layout["test"]])
        return Loaded(images, "CIFAR's batches", with_meta(files), every)

    return {split: partial(load, files) for split, files in layout.items()}


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value
