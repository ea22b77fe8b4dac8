"""How long the trainer trains. Imports no torch."""

from typing import NamedTuple

from cil_export.common.settings import Preset

LARGEST_TRAINED_EPS = 16  # beyond it, training costs too much accuracy
USUAL_EPS = 8
MOST_EPOCHS, FEWEST_STEPS = 12, 400  # of a round
GENTLE_RATE = 0.003


class Effort(NamedTuple):
    round_steps: int
    rounds: int
    batch_size: int
    images: int
    rate: float = 0.006  # a step's change, as a share of each weight's unit
    cut_from: int = 0  # the usual steps of a round, if there are too few images for those

    def on(self, images: int) -> "Effort":
        """Few images are soon learned by heart, so their first round is short and gentle."""
        enough = max(FEWEST_STEPS, round(MOST_EPOCHS * images / self.batch_size))
        if enough >= self.round_steps:
            return self
        return self._replace(round_steps=enough, cut_from=self.round_steps)

    def steps_in(self, number: int) -> int:
        """Of that round. After a short one has failed, each is twice as long."""
        return min(self.round_steps * 2**number, self.cut_from or self.round_steps)

    def rate_in(self, number: int) -> float:
        return GENTLE_RATE if self.cut_from and not number else self.rate

    @property
    def update_steps(self) -> int:
        """Of an update's first round, which has new classes to learn as well."""
        return round(1.75 * self.round_steps)


def effort_for(preset: Preset, on_photos: bool) -> Effort:
    if preset == "paper":
        return Effort(10_000, 3, 128, 500_000)
    return Effort(400, 3, 12, 2000, GENTLE_RATE) if on_photos else Effort(2400, 3, 32, 15_000)
