"""Runs whose first task would come out the same train it once between them."""

from dataclasses import asdict
from pathlib import Path

import torch

from cil_export.common.files import digest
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
        asdict(schedule_for(plan, "first")),
        plan.defense if plan.defense in CHANGES_TRAINING else None,
        device.type,
        str(torch.__version__),
    )
    return folder / f"{key}.safetensors"
