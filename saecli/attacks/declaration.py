"""How an attack, ours or a plug-in's, says what it is. Imports no torch."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal

from cil_export.common.settings import Frozen, Preset
from saecli.perturbations.kinds import Kind

# What `build` may ask for, by the names of its parameters.
GOAL_RESOURCES = "settings", "threat", "target", "outputs", "objective", "guides"
RESOURCES = (
    *GOAL_RESOURCES,
    *("pool", "model", "pipeline", "encoder", "semantics", "listener", "options"),
)


@dataclass(frozen=True)
class Recipe:
    """How long and how fast an attack trains under one preset."""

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
class Attack:
    """`build` gives what the loop trains. Its parameters are all that the attack may read."""

    title: str
    build: Callable[..., Any] | str  # a text is module:name, imported on use
    quick: Recipe
    paper: Recipe | None = None  # None: as `quick`
    kind: Kind = "additive"
    clip: Literal["optional", "needed", "unused"] = "unused"
    options: tuple[str, ...] = ("augment", "defense")  # its settings that not every attack has
    encoder_stride: int = 1  # the encoder sees every so-manyth image of a batch
    encoder_work: float = 256e9  # operations a step, beyond which `quick` shows it fewer
    stronger: str = "--method sae-plus or more --steps"  # what to try when it was weak
    revision: int = 0  # raise it when a change to the code alters what the attack makes
    quick_on_photos: Recipe | None = None  # above thumbnail size. None: as `quick`
    stops_when_fooled: bool = False  # an iterative one may leave an image that has fooled the model
    own_options: type[Frozen] = Frozen  # a plug-in's settings, which `build` gets as `options`

    def recipe(self, preset: Preset, on_photos: bool = False) -> Recipe:
        quick = self.quick_on_photos if self.quick_on_photos and on_photos else self.quick
        return self.paper if self.paper and preset == "paper" else quick

    @property
    def builder(self) -> Callable[..., Any]:
        return resolve_name(self.build) if isinstance(self.build, str) else self.build

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.builder).parameters)

    @property
    def suffix(self) -> str:
        return ".onnx" if self.kind in ("blended", "generator") else ".safetensors"
