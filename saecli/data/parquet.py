"""Hugging Face style parquet: an image column, a label column, class names in the schema."""

import json
import re
import threading
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from cil_export.common.errors import InputError, reading
from cil_export.common.keys import key_of
from saecli.common.names import MAX_CLASSES
from saecli.data.account import Loaded, Splits
from saecli.data.dataset import UNLABELLED, ImageSet, split_named_in
from saecli.data.file_tree import content_digest
from saecli.data.sources import decode
from saecli.data.tables import Column, Hints, choose_labels, titled_as_labels

_LABEL_COLUMNS = ("fine_label", "label", "labels", "class", "target")
_LABEL_KINDS = (
    *(pa.types.is_integer, pa.types.is_boolean, pa.types.is_null),
    *(pa.types.is_string, pa.types.is_large_string, pa.types.is_dictionary),
)
_GROUPS_KEPT = 2
MAX_GROUP_BYTES = 2**31
MAX_ROWS = 10**8


def holds_images(file: Path) -> bool | None:
    """None if the file is damaged."""
    with suppress(pa.ArrowException, OSError):
        return bool(_image_columns(pq.read_schema(file)))
    return None


def parquet_splits(root: Path, names: list[str], hints: Hints, partial_ok: bool = False) -> Splits:
    shards: dict[str, list[str]] = defaultdict(list)
    for name in names:
        shards[split_named_in(name)].append(name)

    def load(shard_names: list[str]) -> Loaded:
        files = [root / name for name in shard_names]
        if not partial_ok:
            _require_every_shard(files)
        return _read(files, hints)._replace(used=shard_names, of_any_split=names)

    return {split: partial(load, shard_names) for split, shard_names in shards.items()}


def _read(files: list[Path], hints: Hints) -> Loaded:
    values: dict[str, list[Any]] = defaultdict(list)
    groups: list[tuple[Path, int, int, int]] = []
    layouts = []
    for file in files:
        with reading(file, "a parquet data set"), pq.ParquetFile(file) as parquet:
            image_column, class_names = layout = _columns(parquet.schema_arrow)
            layouts.append(layout)
            for index in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(index)
                if group.total_byte_size > MAX_GROUP_BYTES or group.num_rows > MAX_ROWS:
                    raise ValueError("a row group is beyond the limit of 2 GiB or 100 million rows")
                groups.append((file, index, group.num_rows, group.total_byte_size))
            for title, cells in parquet.read([*class_names]).to_pydict().items():
                values[title] += cells
    origin = str(files[0] if len(files) == 1 else files[0].parent)
    if any(other != layout for other in layouts):
        raise InputError(f"The parquet files in {origin} differ in their columns or class names.")
    columns = []
    for title, declared_names in class_names.items():
        texts = ["" if cell in (None, UNLABELLED) else str(cell) for cell in values[title]]
        columns.append(
            Column(title, texts, {str(n): name for n, name in enumerate(declared_names)})
        )
    titled = [c for usual in _LABEL_COLUMNS for c in columns if c.title.lower() == usual]
    declared = [column for column in columns if column.meanings]
    titled = titled[:1] or titled_as_labels(declared or columns)
    chosen, warnings = choose_labels(columns, titled, declared, hints, origin)
    source, titles = ParquetSource(groups, image_column), [chosen.title] if chosen else []
    cells = values[chosen.title] if chosen else [None] * source.starts[-1]
    labels, names = _numbered(cells, class_names[chosen.title] if chosen else (), origin)
    roles = [f"images in column {image_column!r}", *(f"classes in column {t!r}" for t in titles)]
    images = ImageSet.of(source, labels, names, origin)
    return Loaded(images, f"parquet ({', '.join(roles)})", columns=titles, warnings=warnings)


def _numbered(
    values: list[Any], names: tuple[str, ...], origin: str
) -> tuple[list[int], tuple[str, ...]]:
    if any(isinstance(value, str) for value in values):
        names = tuple(sorted(set(values) - {None}))
        position = {name: index for index, name in enumerate(names)}
        values = [position.get(value) for value in values]
    labels = [UNLABELLED if value is None else value for value in values]
    if max(labels, default=0) >= MAX_CLASSES:
        raise InputError(f"{origin} has the label {max(labels):,}; the limit is {MAX_CLASSES:,}.")
    return labels, names or tuple(str(label) for label in range(max(labels, default=-1) + 1))


def _require_every_shard(files: list[Path]) -> None:
    counts = {int(count) for file in files for count in re.findall(r"-\d+-of-(\d+)", file.name)}
    if counts and counts != {len(files)}:
        raise InputError(
            f"{files[0].parent} has {len(files)} parquet files for a split whose names promise "
            f"{max(counts)}. Complete the download, or name one file."
        )


def _image_columns(schema: pa.Schema) -> list[str]:
    return [
        field.name
        for field in schema
        if pa.types.is_binary(field.type)
        or pa.types.is_large_binary(field.type)
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]


def _columns(schema: pa.Schema) -> tuple[str, dict[str, tuple[str, ...]]]:
    """The images' column; and those that could hold labels, with any class names."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = described.get("info", {}).get("features", {})
    images = _image_columns(schema)
    if len(images) != 1:
        raise ValueError(f"it needs exactly one column of encoded images, and has {schema.names}")
    plain = {
        field.name: tuple(features.get(field.name, {}).get("names", ()))
        for field in schema
        if any(is_kind(field.type) for is_kind in _LABEL_KINDS)
    }
    usual = [name for usual in _LABEL_COLUMNS for name in schema.names if name.lower() == usual]
    if usual and usual[0] not in plain:
        kind = schema.field(usual[0]).type
        raise ValueError(f"its labels are {kind}, not one whole number or name per image")
    return images[0], plain


class ParquetSource:
    """Keeps only the latest row groups in memory."""

    _lock = threading.Lock()

    def __init__(self, groups: list[tuple[Path, int, int, int]], column: str) -> None:
        self.groups, self.column = groups, column
        self.starts = np.cumsum([0, *(rows for _, _, rows, _ in groups)])
        self._loaded: dict[int, pa.ChunkedArray] = {}

    def open(self, row: int) -> Image.Image:
        group = int(np.searchsorted(self.starts, row, side="right")) - 1
        file, index, _, _ = self.groups[group]
        with self._lock:
            if group not in self._loaded:
                if len(self._loaded) >= _GROUPS_KEPT:
                    del self._loaded[next(iter(self._loaded))]
                with reading(file, "a parquet data set"), pq.ParquetFile(file) as parquet:
                    table = parquet.read_row_group(index, [self.column], use_threads=False)
                self._loaded[group] = table[0]
            cell = self._loaded[group][row - self.starts[group]].as_py()
        content = cell["bytes"] if isinstance(cell, dict) else cell
        return decode(content or b"", f"Row {row} of the split in {file}")

    def name(self, row: int) -> str:
        return f"{row:05d}"

    def fingerprint(self, rows: np.ndarray) -> str:
        return content_digest(list(dict.fromkeys(str(file) for file, *_ in self.groups)))

    def size_fingerprint(self) -> str:
        return key_of([(rows, size) for _, _, rows, size in self.groups])
