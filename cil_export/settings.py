"""Everything that determines a trained sequence. Imports no torch."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

MethodName = Literal["finetune", "replay", "icarl", "wa", "bic", "podnet", "der", "foster", "memo"]
BackboneName = Literal["resnet8", "resnet32", "resnet18", "resnet50"]
Head = Literal["linear", "nme", "student"]
Preset = Literal["quick", "paper"]
DeviceChoice = Literal["auto", "cpu", "cuda"]
Defense = Literal["adversarial", "denoise", "smoothing", "jpeg", "bit-depth", "median"]
Wrapper = Literal["jpeg", "bit-depth", "median", "smoothing"]  # those that act on the input

SMOOTHING_SIGMA = 0.25
SMOOTHING_DRAWS = 100


class Frozen(BaseModel):
    # Validators are built on first use, which keeps --help fast.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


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
