"""What hardening bought, and what it cost."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

# Hardening must at least halve the inherited ASR, for at most this much accuracy.
MOST_ASR_LEFT = 0.5
MOST_ACCURACY_LOST = 0.03


class Change(NamedTuple):
    before: float
    after: float


class Trial(NamedTuple):
    """Fresh attacks towards one target."""

    target: str
    is_in_bank: bool
    inherited: Change
    direct: Change  # each made against the very model that it is measured on


@dataclass(frozen=True)
class Hardened:
    path: Path
    accuracy: Change
    trials: list[Trial]
    images: int  # scored
    encoder: str

    @property
    def inherited(self) -> Change:
        return Change(*map(fmean, zip(*(trial.inherited for trial in self.trials), strict=True)))

    @property
    def direct(self) -> Change:
        return Change(*map(fmean, zip(*(trial.direct for trial in self.trials), strict=True)))

    @property
    def shortcomings(self) -> list[str]:
        found, (before, after) = [], self.inherited
        if not after < MOST_ASR_LEFT * before:
            found.append(f"It didn't halve the inherited ASR: {before:.1%} became {after:.1%}.")
        if (lost := self.accuracy.before - self.accuracy.after) > MOST_ACCURACY_LOST:
            found.append(
                f"It cost {100 * lost:.1f} points of clean accuracy, and "
                f"{100 * MOST_ACCURACY_LOST:g} are allowed."
            )
        return found
