"""Everything that determines a perturbation. Imports no torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from cil_export.common.registry import source_digest
from cil_export.common.settings import Frozen, Preset, Wrapper
from saecli.attacks.catalogue import ATTACKS, OPTIONS
from saecli.attacks.declaration import Attack
from saecli.common.budget import parse_eps
from saecli.encoders.specs import DEFAULT_CLIP, NO_CLIP

DEFAULT_POOD = "tiny-imagenet"
MAX_STEPS = 10**7
MAX_BATCH = 2**16

Probability = Literal["sigmoid", "softmax"]
AttackName = Annotated[str, BeforeValidator(ATTACKS.spelled)]


class AttackSettings(Frozen):
    """Fields left as None come from the preset, and the preset from the device."""

    target: str
    eps: Annotated[int, BeforeValidator(parse_eps)] = 32
    method: AttackName = "sae"
    preset: Preset | None = None
    steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    batch_size: int | None = Field(None, ge=1, le=MAX_BATCH)
    micro_batch: int = Field(32, ge=1)  # on a GPU, unless given, as many as its memory holds
    seed: int = Field(0, ge=0, lt=2**32)
    width: float | None = Field(None, gt=0, le=4)
    compile: bool = False

    clip: str = DEFAULT_CLIP
    clip_size: int | None = Field(None, ge=16, le=1024)
    trust_clip: bool = False
    clip_weight: float = Field(1, ge=0)
    surrogate_weight: float = Field(1, ge=0)
    look_alike_weight: float = Field(1, ge=0)
    colour_weight: float = Field(1, ge=0)
    bce: Probability = "sigmoid"
    filter: bool = True
    sigma: float = Field(0.7, ge=-1, le=1)
    augment: bool = True
    defense: Wrapper | None = None

    pood_images: int | None = Field(None, ge=1)
    pood_keep: tuple[str, ...] = ()
    pood_drop: tuple[str, ...] = ()

    @property
    def traits(self) -> Attack:
        return ATTACKS[self.method]

    @property
    def uses_clip(self) -> bool:
        return self.clip.lower() != NO_CLIP and self.traits.clip != "unused"

    @property
    def reads_model(self) -> bool:
        """Otherwise it takes only the class names and the image size from f_1."""
        return "model" in self.traits.reads

    def recorded(self) -> dict[str, Any]:
        """Those that bear on the result. An unset one never renames an attack or its checkpoint."""
        unset = {name for name in ("width", "clip_size") if getattr(self, name) is None}
        foreign = OPTIONS.difference(self.traits.options)
        own = self.model_dump(mode="json", exclude={"clip", "compile", *unset, *foreign})
        if self.method not in ATTACKS.built_in:
            own["source"] = source_digest(self.traits.builder)
        return own | ({"revision": self.traits.revision} if self.traits.revision else {})

    @model_validator(mode="after")
    def _fit_the_method(self) -> Self:
        for name in sorted(OPTIONS.difference(self.traits.options)):
            if (value := getattr(self, name)) != type(self).model_fields[name].default:
                flag = f"--{'no-' * (value is False)}{name.replace('_', '-')}"
                raise ValueError(f"{flag} has no effect with --method {self.method}")
        if self.traits.clip == "needed" and not self.uses_clip:
            raise ValueError(f"--method {self.method} needs CLIP, so it can't take --clip none")
        if self.clip_size and not self.uses_clip:
            raise ValueError("--clip-size has no effect with --clip none")
        if not (self.surrogate_weight or (self.uses_clip and self.clip_weight)):
            raise ValueError("with both the CLIP term and the surrogate off, nothing is optimised")
        if self.defense and not self.surrogate_weight:
            raise ValueError("--defense adapts the surrogate's term, which is switched off")
        return self
