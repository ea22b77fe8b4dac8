"""Reading other people's torch files without running anything in them."""

import pickle
import warnings
from pathlib import Path

import torch


def load_weights(path: Path) -> object:
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        # torch's own message advises turning the protection off.
        raise ValueError("it holds more than plain tensors, or is no torch file") from None
