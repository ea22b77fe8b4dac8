"""Runs whose first task would come out the same train it once between them."""

import hashlib
from dataclasses import asdict
from pathlib import Path

import torch

from cil_export.common.files import digest
from cil_export.common.registry import source_digest
from cil_export.defenses import CHANGES_TRAINING
from cil_export.methods.base import Method
from cil_export.schedules import schedule_for

# Raise this whenever a change to the code alters what the first task learns.
_RECIPE = 1


def shared_path(folder: Path, method: Method, device: torch.device) -> Path:
    plan = method.plan
    key = digest(
        _RECIPE,
        plan.model_dump(include={"data", "preset", "image_size", "seed"}),
        plan.class_names[: plan.task_sizes[0]],
        repr(method.network),
        _starting_weights(method),
        _own_training(type(method)),
        asdict(schedule_for(plan, "first")),
        plan.defense if plan.defense in CHANGES_TRAINING else None,
        device.type,
        str(torch.__version__),
    )
    return folder / f"{key}.safetensors"


def _starting_weights(method: Method) -> str:
    total = hashlib.sha256()
    for name, tensor in method.state_dict().items():
        total.update(name.encode() + tensor.cpu().contiguous().numpy().tobytes())
    return total.hexdigest()


def _own_training(method: type[Method]) -> list[object]:
    """Empty for a method that trains its first task as the base class does."""
    if (method.first_loss, method.stages) == (Method.first_loss, Method.stages):
        return []
    classes = [own for own in method.__mro__ if issubclass(own, Method)]
    return [(own.__qualname__, source_digest(own), _constants(own)) for own in classes]


def _constants(owner: type) -> dict[str, object]:
    return {k: v for k, v in vars(owner).items() if isinstance(v, int | float | str)}
