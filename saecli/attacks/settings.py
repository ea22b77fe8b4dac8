"""Everything that determines a perturbation. Imports no torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from cil_export.common.options import NO_OPTIONS, OptionValues, resolve_options
from cil_export.common.registry import source_digest
from cil_export.common.settings import Frozen, Preset, Wrapper, added_later
from saecli.attacks.catalogue import ATTACKS, OPTIONS
from saecli.attacks.declaration import Attack
from saecli.common.budget import Fraction, flag_of, parse_eps
from saecli.encoders.specs import DEFAULT_CLIP, NO_CLIP
from saecli.perturbations.kinds import PER_IMAGE, Loss
from saecli.threats.channel import NO_UPLOAD, Upload
from saecli.threats.constraints import (
    MAX_PATCH_SHARE,
    Constraint,
    DeltaPerImage,
    SharedDelta,
    Sticker,
)
from saecli.threats.goals import OTHER_GOALS, Goal, Target, goals_named
from saecli.threats.threat import Knowledge, Threat

DEFAULT_POOD = "tiny-imagenet"
MAX_STEPS = 10**7
MAX_BATCH = 2**16

Probability = Literal["sigmoid", "softmax"]
Start = Literal["zero", "random", "flat"]
AttackName = Annotated[str, BeforeValidator(ATTACKS.spelled)]


class AttackSettings(Frozen):
    """Fields left as None come from the preset, and the preset from the device.

    A `threat` takes the place of the fields that ask for a goal, a budget and a channel.
    """

    threat: Threat | None = added_later()
    target: str = ""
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
    bce: Probability | None = None  # None: as suits the model
    filter: bool = True
    sigma: float | None = Field(None, ge=-1, le=1)  # None: the paper's, if it leaves enough images
    augment: bool = True
    defense: Wrapper | Literal["none"] | None = None  # None: the one that the model declares

    pood_images: int | None = Field(None, ge=1)
    pood_keep: tuple[str, ...] = ()
    pood_drop: tuple[str, ...] = ()

    protect: tuple[str, ...] = ()  # evade these classes, in place of a target
    untargeted: bool = False  # any wrong answer, in place of a target
    patch: Fraction | None = None  # a sticker of this share of the area, in place of ε
    per_image: bool = False
    upload: Upload = NO_UPLOAD
    loss: Loss = "cross-entropy"
    start: Start = "zero"
    options: OptionValues = NO_OPTIONS  # those that a plug-in declares

    @classmethod
    def of(cls, given: "AttackSettings | Threat") -> "AttackSettings":
        return cls(threat=given) if isinstance(given, Threat) else given

    @property
    def other_goals(self) -> list[Goal]:
        """Those beside any targets."""
        if self.threat and not isinstance(self.threat.goal, Target):
            return [self.threat.goal]
        return goals_named(**dict(self))

    @property
    def examples(self) -> list[str]:
        """The classes whose images the attacker must have."""
        return [name for goal in self.other_goals for name in goal.examples]

    @property
    def knowledge(self) -> Knowledge:
        return self.threat.knowledge if self.threat else Knowledge()

    @property
    def constraint(self) -> Constraint:
        if self.patch:
            return Sticker(share=self.patch)
        return (DeltaPerImage if self.traits.kind in PER_IMAGE else SharedDelta)(eps=self.eps)

    def under(self, threat: Threat) -> "AttackSettings":
        """As an attack is given them. It reads its budget here, and no other threat's flags."""
        changes = _fields_for(threat) | {"target": threat.goal.name, "threat": None}
        if not threat.goal.has_target:  # an encoder can only steer δ towards a class
            changes["clip"] = NO_CLIP
        return self.model_copy(update=changes)

    @property
    def traits(self) -> Attack:
        return ATTACKS[self.method]

    @property
    def uses_clip(self) -> bool:
        return self.clip.lower() != NO_CLIP and self.traits.clip != "unused"

    @property
    def reads_model(self) -> bool:
        """Otherwise it takes only the class names and the image size from f_1."""
        return bool({"model", "objective", "pipeline"}.intersection(self.traits.reads))

    def recorded(self) -> dict[str, Any]:
        """All but those that can't change the result. An encoder counts by its weights."""
        foreign = OPTIONS.difference(self.traits.options)
        kept = self.model_dump(mode="json", exclude={"clip", "compile", *foreign})
        kept["options"] = self._resolved_options()
        if "augment" in kept:  # left to itself, SAE+ may drop it
            kept["augment_is_given"] = "augment" in self.model_fields_set
        if self.method not in ATTACKS.built_in:
            kept["source"] = source_digest(self.traits.builder)
        return kept | {"revision": self.traits.revision}

    def _resolved_options(self) -> dict[str, Any]:
        return resolve_options(self.traits.own_options, self.options, self.traits.title)

    @model_validator(mode="before")
    @classmethod
    def _method_for_the_threat(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        asks_more = any(map(given.get, (*OTHER_GOALS, "patch")))
        if given.get("threat"):
            threat = Threat.model_validate(given["threat"])
            fields = _fields_for(threat) | {"per_image": not threat.constraint.is_universal}
            for name in sorted(fields.keys() & given.keys()):
                if given[name] != fields[name]:
                    raise ValueError(f"the threat already settles {name}, so leave that out")
            given, asks_more = given | fields, fields["patch"] or not fields["target"]
        if given.get("per_image"):
            return {"method": "ensemble"} | given
        return {"method": "sae-plus"} | given if asks_more else given

    @model_validator(mode="after")
    def _fit_the_threat(self) -> Self:
        if self.patch is not None and not 0 < self.patch <= MAX_PATCH_SHARE:
            raise ValueError(f"--patch must cover more than 0% and at most {MAX_PATCH_SHARE:.0%}")
        if self.patch and (self.per_image or self.traits.kind != "additive"):
            raise ValueError("--patch is one sticker for all images, so it can't be made per image")
        if self.threat and self.threat.constraint.is_universal and self.traits.kind in PER_IMAGE:
            raise ValueError(f"--method {self.method} attacks each image, and the threat doesn't")
        if self.per_image and self.traits.kind not in PER_IMAGE:
            raise ValueError(f"--method {self.method} makes one δ for all images, not --per-image")
        flags = [goal.flag for goal in self.other_goals] + (["--patch"] if self.patch else [])
        if flags and not {"objective", "pipeline"}.intersection(self.traits.reads):
            raise ValueError(
                f"--method {self.method} only makes a δ towards a target, so it takes no "
                f"{flags[0]}. Leave --method out"
            )
        if self.upload != NO_UPLOAD and not self.reads_model:
            raise ValueError(f"--method {self.method} never sees the model, or its --upload path")
        return self

    @model_validator(mode="after")
    def _fit_the_method(self) -> Self:
        self._resolved_options()
        for name in sorted(OPTIONS.difference(self.traits.options)):
            value = getattr(self, name)
            if value not in (type(self).model_fields[name].default, "none"):
                flag = flag_of(f"no_{name}" if value is False else name)
                raise ValueError(f"{flag} has no effect with --method {self.method}")
        if self.traits.clip == "needed" and not self.uses_clip:
            raise ValueError(f"--method {self.method} needs CLIP, so it can't take --clip none")
        if self.clip_size and not self.uses_clip:
            raise ValueError("--clip-size has no effect with --clip none")
        if not (self.surrogate_weight or (self.uses_clip and self.clip_weight)):
            raise ValueError("with both the CLIP term and the surrogate off, nothing is optimised")
        if self.defense not in (None, "none") and not self.surrogate_weight:
            raise ValueError("--defense adapts the surrogate's term, which is switched off")
        return self


def _fields_for(threat: Threat) -> dict[str, Any]:
    fields = {name: AttackSettings.model_fields[name].default for name in OTHER_GOALS}
    fields["target"] = threat.goal.name if isinstance(threat.goal, Target) else ""
    fields["eps"] = threat.constraint.eps
    fields["patch"] = getattr(threat.constraint, "share", None)
    return fields | dict(threat.channel)
