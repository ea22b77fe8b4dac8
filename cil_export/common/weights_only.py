"""Reading other people's torch files without running anything in them."""

import pickle
import warnings
import zipfile
from pathlib import Path

import torch


class _Ignored:
    """Stands in for a NumPy scalar, such as an accuracy saved beside the weights."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


_NUMPY_SCALARS = ("numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")


MAX_UNPACKED_BYTES = 2**31


def load_weights(path: Path) -> object:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError("it unpacks to more than 2 GiB, the limit")
    try:
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),
            torch.serialization.safe_globals([(_Ignored, name) for name in _NUMPY_SCALARS]),
        ):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        # torch's own message advises turning the protection off.
        raise ValueError("it holds more than plain tensors, or is no torch file") from None
