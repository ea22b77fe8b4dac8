"""The limits that a user sets, and the findings that they accept."""

from enum import Enum
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import model_validator

from cil_export.common.settings import Frozen
from saecli.common.budget import Fraction

Limits = dict[str, float]  # by the name of their setting
ACCURACY, ACCURACY_DROP, RECALL_DROP = "min_clean_accuracy", "max_accuracy_drop", "max_recall_drop"
WITHOUT_FORGETTING = dict.fromkeys([ACCURACY_DROP, RECALL_DROP])


class Bound(Enum):
    CEILING = "maximum"
    FLOOR = "minimum"


Ceiling = Annotated[Fraction | None, Bound.CEILING]
Floor = Annotated[Fraction | None, Bound.FLOOR]


class Gate(Frozen):
    max_asr: Ceiling = None
    max_direct_asr: Ceiling = None
    max_sasr: Ceiling = None
    min_sasr: Floor = None
    max_evasion: Ceiling = None
    max_direct_evasion: Ceiling = None
    min_robust_accuracy: Floor = None
    min_clean_accuracy: Floor = None
    max_accuracy_drop: Ceiling = None
    max_recall_drop: Ceiling = None
    baseline: Path | None = None
    tolerance: Fraction = 0.02
    allow_weak_attack: bool = False
    trust_preprocessing: bool = False
    trust_target: bool = False
    trust_order: bool = False
    judge: Literal["updates", "last"] = "updates"

    @model_validator(mode="after")
    def _takes_effect(self) -> Self:
        if self.judge == "last" and (self.max_sasr, self.min_sasr) != (None, None):
            raise ValueError("--judge last takes --max-asr, since SASR is a mean over all models")
        return self

    def judged(self, releases: int) -> range:
        """Those whose rate counts, from the end. f_1 is the attacker's own, unless it is alone."""
        return range(-1 if self.judge == "last" else min(-1, 1 - releases), 0)

    @property
    def limits(self) -> Limits:
        return {name: value for name, value in self if name in BOUNDS and value is not None}

    @property
    def rate_limits(self) -> Limits:
        """Those that need an attack."""
        clean = ACCURACY, ACCURACY_DROP, RECALL_DROP
        return {name: value for name, value in self.limits.items() if name not in clean}

    @property
    def limits_forgetting(self) -> bool:
        return (self.max_accuracy_drop, self.max_recall_drop) != (None, None)

    @property
    def judges(self) -> bool:
        return bool(self.limits or self.baseline)


# Every limit, by its setting. Its type puts it here, so a new one can't be passed over.
BOUNDS = {
    name: mark
    for name, field in Gate.model_fields.items()
    for mark in field.metadata
    if isinstance(mark, Bound)
}
