"""Everything that determines a trained sequence. Imports no torch."""

from typing import Literal, Self

from pydantic import Field, model_validator

from cil_export.common.settings import Defense, Frozen, Preset

MethodName = Literal["finetune", "replay", "icarl", "wa", "bic", "podnet", "der", "foster", "memo"]
BackboneName = Literal["resnet8", "resnet32", "resnet18", "resnet50"]
Head = Literal["linear", "nme", "student"]


class SplitSettings(Frozen):
    tasks: int | None = Field(None, ge=1)
    initial_classes: int | None = Field(None, ge=2)
    increment: int | None = Field(None, ge=1)
    class_order: tuple[str, ...] | None = None
    order_seed: int = Field(1993, ge=0, lt=2**32)


class TrainSettings(SplitSettings):
    """Fields left as None are filled in from the data and the device."""

    method: MethodName = "icarl"
    preset: Preset | None = None
    backbone: BackboneName | None = None
    image_size: int | None = Field(None, ge=16, le=1024)
    memory_size: int = Field(2000, ge=1)
    epochs: int | None = Field(None, ge=1)
    head: Head = "linear"
    defense: Defense | None = None
    seed: int = Field(1, ge=0)

    @model_validator(mode="after")
    def _head_fits_method(self) -> Self:
        if self.head == "nme" and self.method == "finetune":
            raise ValueError("--head nme needs exemplars, and finetune keeps none")
        if self.head == "student" and self.method != "foster":
            raise ValueError("--head student is for --method foster")
        return self
