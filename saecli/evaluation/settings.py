"""What to measure."""

from typing import Literal

from pydantic import Field

from cil_export.common.settings import SMOOTHING_DRAWS, Frozen, Wrapper
from saecli.threats.channel import Upload

ImageScope = Literal["all", "seen"]


class EvaluationSettings(Frozen):
    limit: int | None = Field(None, ge=1)
    images: ImageScope = "all"
    unlabelled: bool = False
    seed: int = Field(0, ge=0, lt=2**32)
    defense: Wrapper | Literal["none"] | None = None  # None: whatever a model was trained with
    smoothing_draws: int = Field(SMOOTHING_DRAWS, ge=1, le=10_000)
    batch_size: int | None = Field(None, ge=1)
    cache: bool = True
    upload: Upload | None = None  # None: the one that δ was made for
