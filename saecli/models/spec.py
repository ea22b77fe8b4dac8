"""What a user can declare about a model, by flags or in a sequence file."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, PositiveFloat

from cil_export.common.images import MAX_SIDE, Geometry, Size
from cil_export.common.settings import Frozen, Interpolation, Resize, Rounding, added_later


def _per_channel(value: Any) -> Any:
    if isinstance(value, str):
        value = value.strip("()[] ").replace(",", " ").split()
    if isinstance(value, int | float):
        value = [value]
    if isinstance(value, list | tuple) and len(value) not in (1, 3):
        raise ValueError("give one number, or three as R,G,B")
    return tuple(value) * (3 // len(value)) if isinstance(value, list | tuple) else value


def _sides(value: Any) -> Any:
    """A square stays one number, as stored files have it."""
    if isinstance(value, str):
        value = re.split(r"\s*[xX×,]\s*", value.strip("()[] "))
    if not isinstance(value, list | tuple):
        value = [value]
    if len(value) not in (1, 2) or not all(str(side).isdecimal() for side in value):
        raise ValueError("give one side, or the height and the width, as in 16x32")
    height, width = int(value[0]), int(value[-1])
    if min(height, width) < 1 or max(height, width) > MAX_SIDE:
        raise ValueError(f"each side must be from 1 to {MAX_SIDE}")
    return height if height == width else (height, width)


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _problem_type(value: Any) -> Any:
    """Hugging Face spells it multi_label_classification."""
    return str(value).lower().replace("_", "-").removesuffix("-classification")


ProblemType = Literal["single-label", "multi-label", "binary"]
GEOMETRY_FIELDS = {"resize", "crop", "interpolation", "rounding"}
Layout = Literal["nchw", "nhwc"]
Means = Annotated[tuple[float, ...], BeforeValidator(_per_channel)]
Spreads = Annotated[tuple[PositiveFloat, ...], BeforeValidator(_per_channel)]


class ModelIO(Frozen):
    """How to feed and read a model. Its input is (x·scale − mean)/std, for x in [0,1]."""

    mean: Means | None = None
    std: Spreads | None = None
    scale: PositiveFloat | None = None
    bgr: bool | None = None
    layout: Annotated[Layout, BeforeValidator(_lower)] | None = None
    size: Annotated[int | Size, BeforeValidator(_sides)] | None = (
        None  # for graphs that leave it open
    )
    output: str | None = None
    features: str | None = None
    resize: Annotated[Resize, BeforeValidator(_lower)] | None = None
    crop: float | None = Field(None, ge=0.1, le=1)
    interpolation: Annotated[Interpolation, BeforeValidator(_lower)] | None = None
    rounding: Rounding | None = None
    problem_type: Annotated[ProblemType, BeforeValidator(_problem_type)] | None = added_later()
    threshold: float | None = added_later(gt=0, lt=1)  # the probability that an answer needs

    def over(self, defaults: "ModelIO") -> "ModelIO":
        # A crop's share belongs to its way of resizing.
        stale = {"crop": None} if self.resize and self.resize != (defaults.resize or "crop") else {}
        return defaults.model_copy(update=stale | self.model_dump(exclude_none=True))

    @property
    def sides(self) -> Size | None:
        """The height and the width."""
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    @property
    def geometry(self) -> Geometry:
        return Geometry(**self.model_dump(include=GEOMETRY_FIELDS, exclude_none=True))

    @property
    def declares_preprocessing(self) -> bool:
        return any(value is not None for value in (self.mean, self.std, self.scale, self.bgr))


class AsFed(NamedTuple):
    """The same file is another release if it is fed otherwise, or read at another output."""

    sha256: str
    preprocessing: str
    geometry: str
    size: Size | None = None
    output: str | None = None


@dataclass(frozen=True)
class ModelSpec:
    """A model file and what is declared about it. A model with k outputs has the first k labels."""

    path: Path
    labels: tuple[str, ...] | None = None
    io: ModelIO = field(default_factory=ModelIO)
    learned: int | tuple[str, ...] | None = None  # the first so many labels, or these
    mask_unlearned: bool = False
    labels_from: str | None = field(default=None, compare=False)  # a file that nobody named
    is_sorted_by_name: bool = False  # nobody gave its place in the sequence
    # Where an update enters its release. The sequence file needn't exist.
    label_file: Path | None = field(default=None, compare=False)
    sequence_file: Path | None = field(default=None, compare=False)
    stands_in: str | None = field(default=None, compare=False)  # what an attacker made it from

    def declared(self) -> "ModelSpec":
        """All but where it is, and how it was found."""
        return replace(self, path=Path(), is_sorted_by_name=False)
