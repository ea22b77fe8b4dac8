"""What hardening bought, and what it cost."""

import json
from dataclasses import dataclass
from pathlib import Path

from saecli.evaluation.gate import worst
from saecli.evaluation.result import Check, Status
from saecli.workflows.audit.outcome import Audit
from saecli.workflows.retrain.accuracy import Accuracy


@dataclass(frozen=True)
class Hardened:
    path: Path
    sequence: Path  # a sequence file that ends with it
    before: Audit
    after: Audit
    accuracy: Accuracy
    checks: tuple[Check, ...]  # beside the second audit's
    steps: int
    largest_eps: int | None = None  # at which the limits are met, if they aren't as asked

    @property
    def status(self) -> Status:
        return worst([self.after.status or "passed", *(check.status for check in self.checks)])

    def to_json(self) -> str:
        """The second audit's, so that it can serve as a baseline."""
        hardening = {
            "path": str(self.path),
            "steps": self.steps,
            "accuracy": self.accuracy.overall._asdict(),
            "checks": [check.model_dump() for check in self.checks],
            "largest_passing_eps": self.largest_eps,
        }
        more = {"status": self.status, "hardening": hardening, "before": self.before.content()}
        return json.dumps(self.after.content() | more, indent=1) + "\n"
