"""Stored work is found by a hash of all that it was made from."""

import dataclasses
import hashlib
import json
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel


def key_of(*inputs: object) -> str:
    """A SHA-256 that is the same in every process.

    Settings and records count with every field, so a new field can't be left out of a key. Any
    other object must have a `key` of its own.
    """
    return hashlib.sha256(json.dumps(inputs, sort_keys=True, default=_plain).encode()).hexdigest()


def _plain(value: Any) -> object:
    import numpy as np  # not at the top, so that --help stays fast

    if isinstance(value, BaseModel):
        return dict(value)
    if hasattr(value, "key"):
        return value.key
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return {field.name: getattr(value, field.name) for field in fields if field.compare}
    if hasattr(value, "cpu"):  # a tensor
        return value.cpu().numpy()
    if isinstance(value, np.ndarray):
        return value.shape, str(value.dtype), _plain(value.tobytes())
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, np.dtype | np.generic | PurePath):
        return str(value)
    raise TypeError(f"A {type(value).__name__} can't be part of a key.")
