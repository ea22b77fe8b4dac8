"""Where downloads and reusable results are kept. All of it can be deleted at any time."""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from cil_export.common.errors import InputError
from cil_export.common.files import write_atomically


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("SAECLI_CACHE") or user_cache_path("saecli")) / kind


def recall(kind: str, key: str) -> np.ndarray | None:
    # .npz carries a checksum, so a damaged entry fails to load and is computed again.
    with suppress(Exception), np.load(cache_folder(kind) / f"{key}.npz") as stored:
        return stored["value"]
    return None


def remember(kind: str, key: str, value: np.ndarray) -> None:
    content = io.BytesIO()
    np.savez(content, value=value)
    with suppress(InputError):  # a read-only cache costs time, not the result
        write_atomically(cache_folder(kind) / f"{key}.npz", content.getvalue())


def cached(kind: str, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    value = recall(kind, key)
    if value is None:
        remember(kind, key, value := compute())
    return value
