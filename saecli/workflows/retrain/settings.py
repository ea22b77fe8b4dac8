"""How long retraining takes, and what it may cost. Imports no torch."""

from pathlib import Path

from pydantic import Field

from cil_export.common.settings import Frozen
from saecli.attacks.settings import MAX_STEPS
from saecli.common.budget import Fraction
from saecli.workflows.audit.settings import DEFAULT_FOLDER


class HardenSettings(Frozen):
    steps: int | None = Field(None, ge=1, le=MAX_STEPS)  # at most, over all rounds
    # Against the release that it is trained from. By default the gate's, if that has them.
    max_accuracy_drop: Fraction | None = None
    max_recall_drop: Fraction | None = None
    audit_folder: Path = DEFAULT_FOLDER  # the team's next audit will try the perturbations in it
    settings_file: Path | None = None  # a saecli.toml, whose `models` an update may have to extend
