"""Where downloads and reusable results are kept. All of it can be deleted at any time."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from platformdirs import user_cache_path

from cil_export.common.errors import InputError
from cil_export.common.files import write_atomically


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("SAECLI_CACHE") or user_cache_path("saecli")) / kind


@cache
def _spare_folder() -> TemporaryDirectory[str]:
    """Stands in for a read-only cache until the process ends, so that no work is done twice."""
    return TemporaryDirectory()


def _places(kind: str, key: str) -> Iterator[Path]:
    yield cache_folder(kind) / f"{key}.npz"
    yield Path(_spare_folder().name, kind, f"{key}.npz")


def recall(kind: str, key: str) -> np.ndarray | None:
    for place in _places(kind, key):
        # .npz carries a checksum, so a damaged entry fails to load and is computed again.
        with suppress(Exception), np.load(place) as stored:
            return stored["value"]
    return None


def remember(kind: str, key: str, value: np.ndarray) -> None:
    content = io.BytesIO()
    np.savez(content, value=value)
    for place in _places(kind, key):
        with suppress(InputError):
            write_atomically(place, content.getvalue())
            break


def cached(kind: str, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    value = recall(kind, key)
    if value is None:
        remember(kind, key, value := compute())
    return value
