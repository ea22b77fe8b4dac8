"""Stored work is found by a hash of all that it was made from."""

import dataclasses
import hashlib
import json
from typing import Any

import numpy as np
from pydantic import BaseModel


def key_of(*inputs: object) -> str:
    """Settings and records count with every field, so a new field can't be left out of a key."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True, default=_plain).encode()).hexdigest()


def _plain(value: Any) -> object:
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, np.ndarray):
        return value.shape, str(value.dtype), _plain(value.tobytes())
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, np.dtype | np.generic):
        return str(value)
    raise TypeError(f"A {type(value).__name__} can't be part of a key.")
