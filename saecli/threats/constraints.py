"""How much the attacker may change an image, and in what way."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from cil_export.common.settings import Frozen
from saecli.common.budget import LEVELS

MAX_PATCH_SHARE = 0.45  # a larger square, once turned and enlarged, wouldn't fit


class _Budgeted(Frozen):
    eps: int

    has_budget: ClassVar[bool] = True

    @property
    def title(self) -> str:
        return f"at ε {self.eps}/255"


class SharedDelta(_Budgeted):
    """One δ within ε for all images. It is the paper's constraint."""

    kind: Literal["universal"] = "universal"

    is_universal: ClassVar[bool] = True  # made once, on the attacker's own images

    @property
    def means(self) -> str:
        return f"one fixed pattern of at most {self.eps} in 255 levels"

    def covers(self, other: "Constraint") -> bool:
        """Whether all that `other` allows is allowed here too."""
        return isinstance(other, SharedDelta) and other.eps <= self.eps


class DeltaPerImage(_Budgeted):
    kind: Literal["per-image"] = "per-image"

    is_universal: ClassVar[bool] = False

    @property
    def title(self) -> str:
        return f"{super().title} per image"

    @property
    def means(self) -> str:
        return f"a pattern made for each image, of at most {self.eps} in 255 levels"

    def covers(self, other: "Constraint") -> bool:
        return other.has_budget and other.eps <= self.eps


class Sticker(Frozen):
    """A square of any colours, placed, turned and scaled at random."""

    kind: Literal["patch"] = "patch"
    share: float = Field(gt=0, le=MAX_PATCH_SHARE)  # of the image's area

    eps: ClassVar[int] = LEVELS
    has_budget: ClassVar[bool] = False
    is_universal: ClassVar[bool] = True

    @property
    def title(self) -> str:
        return f"with a {100 * self.share:g}% patch"

    @property
    def means(self) -> str:
        return f"a sticker on {100 * self.share:g}% of the image"

    def covers(self, other: "Constraint") -> bool:
        return isinstance(other, Sticker) and other.share <= self.share


Constraint = Annotated[SharedDelta | DeltaPerImage | Sticker, Field(discriminator="kind")]
