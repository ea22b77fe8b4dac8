"""All it takes to rebuild a run's networks. Imports no torch."""

from itertools import accumulate
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from cil_export.common.options import NO_OPTIONS, OptionValues
from cil_export.common.settings import Defense, Frozen, Preset

RESNETS = ("resnet8", "resnet32", "resnet18", "resnet50")
TIMM = "timm:"
# Raise this when a change to the code alters what training learns, so that old work isn't reused.
REVISION = 0


def _backbone(name: Any) -> str:
    text = str(name)
    if text.lower().startswith(TIMM) and text[len(TIMM) :]:
        return TIMM + text[len(TIMM) :]
    if text.lower() not in RESNETS:
        raise ValueError(f"choose from {', '.join(RESNETS)} or timm:NAME")
    return text.lower()


BackboneName = Annotated[str, BeforeValidator(_backbone)]
Head = Literal["linear", "nme", "student"]


class Plan(Frozen):
    method: str  # a plug-in's may be gone
    preset: Preset
    backbone: BackboneName
    wide_stem: bool
    image_size: int
    class_names: tuple[str, ...]
    task_sizes: tuple[int, ...]
    memory_size: int
    epochs: int | None
    head: Head
    defense: Defense | None
    seed: int
    data: str
    lr: float | None = None
    batch_size: int | None = None
    options: OptionValues = NO_OPTIONS
    source: str | None = None  # a digest of a plug-in's code
    revision: int = 0

    def classes_after(self, task: int) -> int:
        """Classes learned once `task` (counted from 0) is over."""
        return [0, *accumulate(self.task_sizes)][task + 1]
