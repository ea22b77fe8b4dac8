"""Everything that determines a perturbation. Imports no torch."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from cil_export.settings import Frozen, Preset, Wrapper
from saecli.budget import parse_eps

DEFAULT_CLIP = "ViT-B-32:laion2b_s34b_b79k"
NO_CLIP = "none"
# An attack that fools its own surrogate less often than this is reported as weak.
WEAK_SUCCESS = 0.5

AttackName = Literal["sae"]
Probability = Literal["sigmoid", "softmax"]


class AttackSettings(Frozen):
    """Fields left as None come from the preset, and the preset from the device."""

    target: str
    eps: Annotated[int, BeforeValidator(parse_eps)] = 32
    method: AttackName = "sae"
    preset: Preset | None = None
    steps: int | None = Field(None, ge=1)
    batch_size: int | None = Field(None, ge=1)
    micro_batch: int = Field(32, ge=1)
    seed: int = Field(0, ge=0, lt=2**32)

    clip: str = DEFAULT_CLIP
    trust_clip: bool = False
    clip_weight: float = Field(1, ge=0)
    surrogate_weight: float = Field(1, ge=0)
    bce: Probability = "sigmoid"
    filter: bool = True
    sigma: float = Field(0.7, ge=-1, le=1)
    augment: bool = True
    defense: Wrapper | None = None

    pood_images: int | None = Field(None, ge=1)
    pood_keep: tuple[str, ...] = ()
    pood_drop: tuple[str, ...] = ()

    @property
    def uses_clip(self) -> bool:
        return self.clip.lower() != NO_CLIP

    @model_validator(mode="after")
    def _has_a_loss(self) -> Self:
        if not (self.surrogate_weight or (self.uses_clip and self.clip_weight)):
            raise ValueError("with both the CLIP term and the surrogate off, nothing is optimised")
        if self.defense and not self.surrogate_weight:
            raise ValueError("--defense adapts the surrogate's term, which is switched off")
        return self


@dataclass(frozen=True)
class Recipe:
    batch_size: int
    steps: int | None  # None: as many as `epochs` take
    epochs: int
    pood_images: int | None
    decays: bool  # the learning rate falls linearly over the second half
    all_prompts: bool

    def steps_over(self, images: int, batch_size: int) -> int:
        return self.steps or math.ceil(self.epochs * images / batch_size)


RECIPES: dict[Preset, Recipe] = {
    "paper": Recipe(256, None, 50, None, decays=False, all_prompts=True),
    "quick": Recipe(16, 300, 0, 2000, decays=True, all_prompts=False),
}
