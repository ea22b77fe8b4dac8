"""What retraining bought, and what it cost."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from saecli.evaluation.forgetting import Forgetting
from saecli.evaluation.result import FORMAT, Check, Recalls, Status, worst, worst_first
from saecli.workflows.audit.outcome import Audit
from saecli.workflows.retrain.accuracy import Accuracy


@dataclass(frozen=True)
class Retrained:
    path: Path
    original: Path
    sequence: Path  # a sequence file that ends with it
    added: tuple[str, ...]  # the new classes
    before: Audit | None  # it stops at its first failure
    after: Audit | None  # None without a limit
    recalls: tuple[Recalls, ...]  # ending with the original's and its own. Empty if time ran out
    checks: tuple[Check, ...]  # the claims beside the audit's
    steps: int = 0
    trained_share: float = 0  # of the weights that the scores depend on
    largest_eps: int | None = None  # at which the limits are met, if they aren't as asked
    doubts: tuple[Check, ...] = ()  # the sanity checks that keep those claims from holding
    may_gain: bool = False  # from more training, on a limit that it misses

    @property
    def accuracy(self) -> Accuracy | None:
        """None if the time ran out, and then there is no new model yet."""
        return Accuracy.of(Forgetting(*self.recalls[-2:])) if self.recalls else None

    @property
    def claims(self) -> tuple[Check, ...]:
        audited = self.after.claims if self.after else ()
        return worst_first([*audited, *(claim for claim in self.checks if claim not in audited)])

    @property
    def status(self) -> Status:
        return worst(claim.status for claim in self.claims)

    def to_json(self) -> str:
        """The last audit's, so that it can serve as a baseline."""
        accuracy = self.accuracy.overall._asdict() if self.accuracy else {}
        if self.accuracy and self.added:
            accuracy["new_classes"] = self.accuracy.new_classes
            accuracy["all_classes"] = self.accuracy.all_classes
        content: dict[str, Any] = self.after.content() if self.after else {"format": FORMAT}
        content["status"] = self.status
        content["claims"] = [claim.model_dump(mode="json") for claim in self.claims]
        content["before"] = self.before and self.before.content()
        content["update" if self.added else "hardening"] = {
            "path": str(self.path),
            "added": self.added,
            "steps": self.steps,
            "trained_share": self.trained_share,
            "accuracy": accuracy,
            "recalls": [own.model_dump(mode="json") for own in self.recalls],
            "checks": [check.model_dump(mode="json") for check in self.checks],
            "largest_passing_eps": self.largest_eps,
        }
        return json.dumps(content, indent=1) + "\n"
