"""Runs whose first task would come out the same train it once between them."""

import hashlib
from dataclasses import asdict
from pathlib import Path

import torch

from cil_export.common.keys import key_of
from cil_export.defenses import CHANGES_TRAINING
from cil_export.methods.base import Method
from cil_export.schedules import schedule_for

_FIRST_TASK_HOOKS = ("__init__", "first_network", "first_head", "stages", "first_loss")
# These bear on later tasks alone, or through the other parts of the key.
_NOT_IN_KEY = {
    *("method", "options", "source", "class_names", "task_sizes", "memory_size", "head"),
    *("wide_stem", "defense"),
}


def shared_path(folder: Path, method: Method, device: torch.device) -> Path | None:
    """None for a plug-in with a first task of its own, since that may depend on anything."""
    plan, kind = method.plan, type(method)
    is_usual = all(getattr(kind, hook) is getattr(Method, hook) for hook in _FIRST_TASK_HOOKS)
    if plan.source and not is_usual:
        return None
    weights = hashlib.sha256(repr(method.network).encode())
    for tensor in method.state_dict().values():
        weights.update(tensor.cpu().contiguous().numpy().tobytes())
    key = key_of(
        plan.model_dump(exclude=_NOT_IN_KEY),
        None if is_usual else plan.method,
        plan.class_names[: plan.task_sizes[0]],
        plan.defense if plan.defense in CHANGES_TRAINING else None,
        asdict(schedule_for(plan, "first")),
        weights.hexdigest(),
        device.type,
        str(torch.__version__),
    )
    return folder / f"{key}.safetensors"
