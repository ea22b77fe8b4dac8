"""A universal perturbation δ: its budget, its file, and how it is put on an image."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from cil_export.errors import InputError, reading
from cil_export.files import check_format, write_atomically
from cil_export.images import Size
from saecli.budget import LEVELS, parse_eps
from saecli.inputs import MIB, require_file

FORMAT = 1
MAX_FILE_BYTES = 256 * MIB
# Lets float16 storage through, and is far too little to change an 8-bit pixel.
_SLACK_LEVELS = 0.1

PixelRange = Literal["0,1", "-1,1", "0,255"]
_SPANS = {"0,1": 1, "-1,1": 2, "0,255": 255}
_TEXT_FIELDS = ("method", "clip", "surrogate_sha256", "preprocessing")


@dataclass(frozen=True, eq=False)
class Perturbation:
    """`delta` is float32 [3,H,W] in [0,1] units, and is never larger than `eps` levels of 255."""

    delta: np.ndarray
    target: str
    eps: int
    provenance: dict[str, Any] = field(default_factory=dict)
    name: str = "δ"

    def __post_init__(self) -> None:
        _require_finite_image(self.delta, self.name)
        largest = largest_change(self.delta)
        if largest > parse_eps(self.eps) + _SLACK_LEVELS:
            raise InputError(
                f"{self.name} changes a pixel by {largest:.4g} levels, beyond ε = {self.eps}. "
                "If it is stored in other units, give --delta-range=-1,1 or --delta-range=0,255; "
                "otherwise give its true --eps."
            )

    @property
    def size(self) -> Size:
        return self.delta.shape[1], self.delta.shape[2]

    @property
    def levels(self) -> np.ndarray:
        """int16 [H,W,3]. Pixels are whole numbers, so rounding δ is rounding x + δ."""
        return np.rint(self.delta.transpose(1, 2, 0) * LEVELS).astype(np.int16, order="C")

    @property
    def sha256(self) -> str:
        """Of what it does to an image, whatever file it came in."""
        return hashlib.sha256(str(self.size).encode() + self.levels.tobytes()).hexdigest()

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """uint8 [N,H,W,3] images with δ on them, exactly as a PNG would hold them."""
        return add_levels(pixels, self.levels)

    def save(self, path: str | Path) -> None:
        metadata = {"format": str(FORMAT), "target": self.target, "eps": str(self.eps)}
        for key, value in self.provenance.items():
            metadata[key] = value if key in _TEXT_FIELDS else json.dumps(value)
        tensors = {"delta": np.ascontiguousarray(self.delta, np.float32)}
        write_atomically(Path(path), save(tensors, metadata))


def add_levels(pixels: np.ndarray, levels: np.ndarray) -> np.ndarray:
    total = np.add(pixels, levels, dtype=np.int16)
    return total.clip(0, LEVELS, out=total).astype(np.uint8)


def largest_change(delta: np.ndarray) -> float:
    return float(np.abs(delta).max()) * LEVELS


def load_perturbation(
    path: str | Path,
    *,
    target: str | None = None,
    eps: int | str | None = None,
    pixel_range: PixelRange = "0,1",
) -> Perturbation:
    """Read safetensors, .npy or .pth. Files from elsewhere need `target` and `eps`."""
    delta, stored = read_delta(Path(path), pixel_range)
    if eps and "eps" in stored and parse_eps(eps) > parse_eps(stored["eps"]):
        raise InputError(f"{path} was made for ε {stored['eps']}, not {eps}. Leave --eps out.")
    target, eps = target or stored.pop("target", None), eps or stored.pop("eps", None)
    if target is None or eps is None:
        raise InputError(f"{path} doesn't say its target and budget. Give --target and --eps.")
    provenance = {key: value for key, value in stored.items() if key not in ("target", "eps")}
    return Perturbation(delta, target, parse_eps(eps), provenance, str(path))


def read_delta(path: Path, pixel_range: PixelRange = "0,1") -> tuple[np.ndarray, dict[str, Any]]:
    """δ as float32 [3,H,W] in [0,1] units, and our metadata if the file has it."""
    require_file(path, "a perturbation", MAX_FILE_BYTES)
    stored: dict[str, Any] = {}
    with reading(path, "a perturbation", "Give a whole .safetensors, .npy or .pth file."):
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
        elif path.suffix.lower() in (".pth", ".pt"):
            array = _read_torch(path)
        else:
            with safe_open(path, "np") as tensors:
                array = tensors.get_tensor(_only_tensor(tensors.keys()))
                stored = _our_metadata(tensors.metadata() or {}, path)
        if array.dtype.kind not in "fi":
            raise ValueError(f"it holds {array.dtype} values, not signed changes")
    if stored and pixel_range != "0,1":
        raise InputError(f"{path} is saecli's own, in [0,1] units. Leave --delta-range out.")
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 3 and array.shape[0] != 3 and array.shape[2] == 3:
        array = array.transpose(2, 0, 1)
    _require_finite_image(array, path)
    return (array / _SPANS[pixel_range]).astype(np.float32), stored


def _require_finite_image(delta: np.ndarray, name: object) -> None:
    if delta.ndim != 3 or delta.shape[0] != 3 or not delta.size:
        raise InputError(f"{name} has shape {list(delta.shape)}. A perturbation is [3,H,W].")
    if not np.isfinite(delta).all():
        raise InputError(f"{name} holds NaN or infinite values. Make it again.")


def _our_metadata(metadata: dict[str, str], path: Path) -> dict[str, Any]:
    if not {"format", "target", "eps"} <= metadata.keys() or not metadata["format"].isdecimal():
        return {}
    check_format(path, metadata.pop("format"), FORMAT)
    as_text = (*_TEXT_FIELDS, "target", "eps")
    return {key: text if key in as_text else json.loads(text) for key, text in metadata.items()}


def _only_tensor(names: list[str]) -> str:
    if len(names) != 1 and "delta" not in names:
        raise ValueError(f"it holds {len(names)} tensors, and none is called 'delta'")
    return "delta" if "delta" in names else names[0]


def _read_torch(path: Path) -> np.ndarray:
    import torch

    from cil_export.weights_only import load_weights

    content = load_weights(path)
    if isinstance(content, dict):
        content = content[_only_tensor([k for k, v in content.items() if torch.is_tensor(v)])]
    if not isinstance(content, torch.Tensor):
        raise ValueError(f"it holds a {type(content).__name__}, not a tensor")
    return (content.float() if content.is_floating_point() else content).detach().numpy()
