"""How long retraining takes, and what it may cost. Imports no torch."""

from pydantic import Field

from cil_export.common.settings import Frozen
from saecli.attacks.settings import MAX_STEPS
from saecli.common.budget import Fraction


class HardenSettings(Frozen):
    steps: int | None = Field(None, ge=1, le=MAX_STEPS)  # at most, over all rounds
    max_accuracy_drop: Fraction | None = None
