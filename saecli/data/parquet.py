"""Hugging Face style parquet: an image column, a label column, class names in the schema."""

import json
import re
import threading
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from cil_export.common.errors import InputError, reading
from cil_export.common.files import digest
from saecli.data.dataset import UNLABELLED, ImageSet, Splits, split_named_in
from saecli.data.decoding import decode
from saecli.data.file_tree import content_digest
from saecli.data.names import MAX_CLASSES

_LABEL_COLUMNS = ("fine_label", "label", "labels", "class", "target")
_GROUPS_KEPT = 2
MAX_GROUP_BYTES = 2**31
MAX_ROWS = 10**8


def parquet_splits(root: Path, files: list[Path], partial_ok: bool = False) -> Splits:
    shards: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        shards[split_named_in(file.relative_to(root).as_posix())].append(file)
    return {split: partial(_read, paths, partial_ok) for split, paths in shards.items()}


def _read(files: list[Path], partial_ok: bool) -> ImageSet:
    if not partial_ok:
        _require_every_shard(files)
    values: list[Any] = []
    groups: list[tuple[Path, int, int, int]] = []
    layouts = set()
    for file in files:
        with reading(file, "a parquet data set"), pq.ParquetFile(file) as parquet:
            image_column, label_column, names = layout = _columns(parquet.schema_arrow)
            layouts.add(layout)
            for index in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(index)
                if group.total_byte_size > MAX_GROUP_BYTES or group.num_rows > MAX_ROWS:
                    raise ValueError("a row group is beyond the limit of 2 GiB or 100 million rows")
                groups.append((file, index, group.num_rows, group.total_byte_size))
            if label_column:
                values += parquet.read([label_column])[0].to_pylist()
            else:
                values += [None] * parquet.metadata.num_rows
    origin = str(files[0] if len(files) == 1 else files[0].parent)
    if len(layouts) > 1:
        raise InputError(f"The parquet files in {origin} differ in their columns or class names.")
    if any(isinstance(value, str) for value in values):
        names = tuple(sorted(set(values) - {None}))
        position = {name: index for index, name in enumerate(names)}
        values = [position.get(value) for value in values]
    labels = [UNLABELLED if value is None else value for value in values]
    if max(labels, default=0) >= MAX_CLASSES:
        raise InputError(f"{origin} has the label {max(labels):,}; the limit is {MAX_CLASSES:,}.")
    names = names or tuple(str(label) for label in range(max(labels, default=-1) + 1))
    return ImageSet.of(ParquetSource(groups, image_column), labels, names, origin)


def _require_every_shard(files: list[Path]) -> None:
    counts = {int(m[1]) for file in files if (m := re.search(r"-\d+-of-(\d+)", file.name))}
    if counts and counts != {len(files)}:
        raise InputError(
            f"{files[0].parent} has {len(files)} parquet files for a split whose names promise "
            f"{max(counts)}. Complete the download, or name one file."
        )


def _columns(schema: pa.Schema) -> tuple[str, str | None, tuple[str, ...]]:
    described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = described.get("info", {}).get("features", {})
    images = [
        field.name
        for field in schema
        if pa.types.is_binary(field.type)
        or pa.types.is_large_binary(field.type)
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]
    if len(images) != 1:
        raise ValueError(f"it needs exactly one column of encoded images, and has {schema.names}")
    labels = [name for usual in _LABEL_COLUMNS for name in schema.names if name.lower() == usual]
    labels = labels[:1] or [name for name in schema.names if "names" in features.get(name, {})]
    if len(labels) > 1:
        raise ValueError(f"any of {labels} may be the label; call one of them 'label'")
    if not labels:
        return images[0], None, ()
    kind = schema.field(labels[0]).type
    if pa.types.is_nested(kind) or pa.types.is_floating(kind):
        raise ValueError(f"its labels are {kind}, not one whole number or name per image")
    return images[0], labels[0], tuple(features.get(labels[0], {}).get("names", ()))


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
        return digest([(rows, size) for _, _, rows, size in self.groups])
