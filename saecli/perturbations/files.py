"""Reading a perturbation of any kind, ours or another's."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from cil_export.common.errors import InputError, reading
from cil_export.common.files import check_format, require_checksum
from cil_export.common.images import MAX_SIDE, Size
from saecli.common.budget import parse_eps
from saecli.common.inputs import require_file
from saecli.data.arrays import read_array
from saecli.models.graph_search import dimensions
from saecli.models.onnx_file import OnnxFile
from saecli.perturbations.base import CHECKSUM, FORMAT, MAX_FILE_BYTES, TEXT_FIELDS, AnyPerturbation
from saecli.perturbations.kinds import PixelRange
from saecli.perturbations.patch import Patch
from saecli.perturbations.per_image import METADATA_PREFIX, SURROGATE_TENSOR, PerImageAttack
from saecli.perturbations.universal import Perturbation, require_finite_image
from saecli.threats.goals import Goal, goals_named

_SPANS = {"0,1": 1, "-1,1": 2, "0,255": 255}


def load_perturbation(
    path: str | Path,
    *,
    target: str | None = None,
    eps: int | str | None = None,
    pixel_range: PixelRange = "0,1",
    protect: Sequence[str] = (),
    untargeted: bool = False,
) -> AnyPerturbation:
    """Read safetensors, .npy, .pth or an ONNX generator.

    Foreign files need `eps`, and a goal: a `target`, classes to `protect`, or `untargeted`.
    """
    content, stored = read_content(Path(path), pixel_range)
    if eps and "eps" in stored:
        # A δ is refused if it exceeds a lower budget; other kinds would be quietly cut.
        excess = parse_eps(eps) - parse_eps(stored["eps"])
        if excess > 0 or (excess and "kind" in stored):
            raise InputError(f"{path} was made for ε {stored['eps']}, not {eps}. Leave --eps out.")
    goal = _goal_to_measure(protect=protect, untargeted=untargeted)
    target, eps = goal.name if goal else target or stored.get("target"), eps or stored.get("eps")
    if target is None or eps is None:
        raise InputError(f"{path} doesn't say its target and budget. Give --target and --eps.")
    facts = {key: value for key, value in stored.items() if key not in ("target", "eps", "size")}
    if goal:
        facts["measured_for"] = goal.model_dump(mode="json")
    if isinstance(content, bytes):
        return PerImageAttack(content, stored["size"], target, parse_eps(eps), facts, str(path))
    if stored.get("kind") == "patch":
        return Patch(content, _size(stored["size"]), target, facts, str(path))
    return Perturbation(content, target, parse_eps(eps), facts, str(path))


def _goal_to_measure(**flags: Any) -> Goal | None:
    goals = goals_named(**flags)
    if len(goals) > 1:
        raise InputError(f"δ is measured for one goal. Give {goals[0].flag} or {goals[1].flag}.")
    return goals[0] if goals else None


def read_content(
    path: Path, pixel_range: PixelRange = "0,1"
) -> tuple[np.ndarray | bytes, dict[str, Any]]:
    """δ as float32 [3,H,W] in [0,1] units, or a per-image attack's graph; and our metadata."""
    require_file(path, "a perturbation", MAX_FILE_BYTES)
    with reading(path, "a perturbation", "Give a whole .safetensors, .npy, .pth or .onnx file."):
        content, stored = _READERS.get(path.suffix.lower(), _read_safetensors)(path)
        if isinstance(content, np.ndarray) and content.dtype.kind not in "fi":
            raise ValueError(f"it holds {content.dtype} values, not signed changes")
    checksum = hashlib.sha256(content if isinstance(content, bytes) else content.tobytes())
    require_checksum(path, stored.pop(CHECKSUM, None), checksum.hexdigest(), "Make it again.")
    if stored and pixel_range != "0,1":
        raise InputError(f"{path} is in [0,1] units. Leave --delta-range out.")
    if isinstance(content, bytes):
        return content, stored
    if content.ndim == 4 and len(content) == 1:
        content = content[0]
    if content.ndim == 3 and content.shape[0] != 3 and content.shape[2] == 3:
        content = content.transpose(2, 0, 1)
    require_finite_image(content, path)
    return (content / _SPANS[pixel_range]).astype(np.float32), stored


def is_attack_graph(path: Path) -> bool:
    """Whether `path` is a generator of ours rather than a classifier."""
    is_onnx = path.suffix.lower() == ".onnx" and path.is_file()
    return is_onnx and bool(_attack_properties(OnnxFile.read(path)))


_Read = tuple[np.ndarray | bytes, dict[str, Any]]


def _read_safetensors(path: Path) -> _Read:
    with safe_open(path, "np") as tensors:
        stored = _our_metadata(tensors.metadata() or {}, path)
        if stored.get("kind") == "iterative":
            size = {"size": _size(stored["size"])}
            return tensors.get_tensor(SURROGATE_TENSOR).tobytes(), stored | size
        return tensors.get_tensor(_only_tensor(tensors.keys())), stored


def _read_generator(path: Path) -> _Read:
    file = OnnxFile.read(path)
    stored, model = _our_metadata(_attack_properties(file), path), file.with_weights()
    shape = dimensions(model.graph.input[0])
    if len(shape) != 4 or shape[1] != 3 or None in shape[2:]:
        raise ValueError(f"its input is {shape}, and a generator's is [N,3,H,W] with H and W fixed")
    model.ClearField("metadata_props")
    return model.SerializeToString(), {"kind": "generator", **stored, "size": _size(shape[2:])}


def _read_numpy(path: Path) -> _Read:
    with path.open("rb") as file:
        return read_array(file, MAX_FILE_BYTES), {}


def _read_torch(path: Path) -> _Read:
    import torch

    from cil_export.common.weights_only import load_weights

    content = load_weights(path)
    if isinstance(content, dict):
        content = content[_only_tensor([k for k, v in content.items() if torch.is_tensor(v)])]
    if not isinstance(content, torch.Tensor):
        raise ValueError(f"it holds a {type(content).__name__}, not a tensor")
    if content.numel() * 4 > MAX_FILE_BYTES:  # a small file can hold a vast view of one number
        raise ValueError(f"its tensor of shape {list(content.shape)} is beyond the size limit")
    return (content.float() if content.is_floating_point() else content).detach().numpy(), {}


_READERS = {".npy": _read_numpy, ".pth": _read_torch, ".pt": _read_torch, ".onnx": _read_generator}


def _size(sides: list[Any]) -> Size:
    height, width = map(int, sides)
    if not 0 < min(height, width) <= max(height, width) <= MAX_SIDE:
        raise ValueError(f"it is for {height}×{width} images, and the limit is {MAX_SIDE} a side")
    return height, width


def _attack_properties(file: OnnxFile) -> dict[str, str]:
    return {
        entry.key.removeprefix(METADATA_PREFIX): entry.value
        for entry in file.proto.metadata_props
        if entry.key.startswith(METADATA_PREFIX)
    }


def _our_metadata(metadata: dict[str, str], path: Path) -> dict[str, Any]:
    if not {"format", "target", "eps"} <= metadata.keys() or not metadata["format"].isdecimal():
        return {}
    check_format(path, metadata.pop("format"), FORMAT)
    as_text = (*TEXT_FIELDS, "target", "eps")
    return {key: text if key in as_text else json.loads(text) for key, text in metadata.items()}


def _only_tensor(names: list[str]) -> str:
    if len(names) != 1 and "delta" not in names:
        raise ValueError(f"it holds {len(names)} tensors, and none is called 'delta'")
    return "delta" if "delta" in names else names[0]
