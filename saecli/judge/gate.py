"""The limits that a user sets, and the findings that they accept."""

from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from cil_export.common.settings import Frozen
from saecli.common.budget import Fraction

Limits = dict[str, float]  # by the name of their setting


class Gate(Frozen):
    max_asr: Fraction | None = None
    max_sasr: Fraction | None = None
    min_sasr: Fraction | None = None
    max_evasion: Fraction | None = None
    min_robust_accuracy: Fraction | None = None
    min_clean_accuracy: Fraction | None = None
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


def limits_in(*settings: Frozen) -> Limits:
    """Every setting that begins with max or min is a limit, so a new one can't be passed over."""
    return {
        name: value
        for each in settings
        for name, value in each
        if name.startswith(("max_", "min_")) and value is not None
    }
