"""Which attacks there are, what each needs, and its presets. Imports no torch."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from cil_export.common.settings import Preset

AttackName = Literal[
    "sae", "sae-plus", "mifgsm", "univintruder", "cleansheet", "aim", "gaker", "cgnc"
]
# One δ; one mask and pattern; a network run on each image; an optimisation run on each image.
Kind = Literal["additive", "blended", "generator", "iterative"]
PER_IMAGE: tuple[Kind, ...] = ("generator", "iterative")


@dataclass(frozen=True)
class Recipe:
    batch_size: int
    rate: float
    steps: int | None = None  # None: as many as `epochs` take
    epochs: int = 0
    pood_images: int | None = None
    decays: bool = False  # the learning rate falls linearly over the second half
    width: float = 1  # of the networks that the attack trains

    def steps_over(self, images: int, batch_size: int) -> int:
        return self.steps or math.ceil(self.epochs * images / batch_size)


@dataclass(frozen=True)
class Traits:
    title: str
    kind: Kind
    clip: Literal["optional", "needed", "unused"]
    options: tuple[str, ...]  # the settings that it has and some other attack lacks
    recipes: dict[Preset, Recipe]
    revision: int = 0  # raise it when a change to the code alters what the attack makes

    @property
    def suffix(self) -> str:
        return ".onnx" if self.kind in ("blended", "generator") else ".safetensors"


_QUICK = Recipe(16, 0.01, steps=300, pood_images=2000, decays=True)
_QUICK_NETWORK = replace(_QUICK, rate=2e-3, width=0.25)
_TEN_STEPS = Recipe(16, 0, steps=10, pood_images=64)
_WEIGHTS = ("clip_weight", "surrogate_weight")

ATTACKS: dict[AttackName, Traits] = {
    "sae": Traits(
        "SAE",
        "additive",
        "optional",
        (*_WEIGHTS, "bce", "filter", "sigma", "augment", "clip_size", "defense"),
        {"paper": Recipe(256, 0.01, epochs=50), "quick": _QUICK},
    ),
    "sae-plus": Traits(
        "SAE+",
        "additive",
        "optional",
        (*_WEIGHTS, "look_alike_weight", "colour_weight", "augment", "clip_size", "defense"),
        {
            "paper": Recipe(64, 0.03, steps=1500, pood_images=20_000, decays=True),
            "quick": Recipe(16, 0.03, steps=600, pood_images=3000, decays=True),
        },
    ),
    "mifgsm": Traits(
        "MI-FGSM", "iterative", "unused", ("defense",), {"paper": _TEN_STEPS, "quick": _TEN_STEPS}
    ),
    "univintruder": Traits(
        "UnivIntruder",
        "additive",
        "needed",
        ("augment", "clip_size"),
        {"paper": Recipe(256, 0.005, steps=5000), "quick": _QUICK},
    ),
    "cleansheet": Traits(
        "CleanSheet",
        "blended",
        "unused",
        ("width", "defense"),
        {"paper": Recipe(128, 0.01, epochs=100), "quick": replace(_QUICK, rate=0.05, width=0.25)},
    ),
    "aim": Traits(
        "AIM",
        "generator",
        "unused",
        ("width", "defense"),
        {"paper": Recipe(16, 2e-4, epochs=10), "quick": _QUICK_NETWORK},
    ),
    "gaker": Traits(
        "GAKer",
        "generator",
        "unused",
        ("width", "defense"),
        {"paper": Recipe(32, 1e-4, epochs=20), "quick": _QUICK_NETWORK},
    ),
    "cgnc": Traits(
        "CGNC",
        "generator",
        "needed",
        ("width", "defense"),
        {"paper": Recipe(20, 2e-4, epochs=10), "quick": _QUICK_NETWORK},
    ),
}
OPTIONS = frozenset(option for traits in ATTACKS.values() for option in traits.options)
GUIDED: tuple[AttackName, ...] = ("aim", "gaker")
