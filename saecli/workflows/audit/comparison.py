"""An audit beside its baseline: which of the stored figures answer today's question."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from saecli.evaluation.releases import Releases
from saecli.evaluation.result import Result
from saecli.judge.baseline import Budget, StoredAudit, question_of, weakest
from saecli.threats.goals import OTHER_GOALS, Goal
from saecli.threats.threat import Threat
from saecli.workflows.audit.outcome import BreakingBudget

# Settings that the threat holds, and those that make an attacker no stronger.
_NO_PART_OF_THE_ATTACKER = {
    *("threat", "target", "eps", "patch", "per_image", "upload", "defense", *OTHER_GOALS),
    *("seed", "micro_batch", "compile", "trust_clip"),
}
_NAMING_A_SEARCH = {"attacker", "goal", "constraint", "limit"}


@dataclass
class Comparison:
    stored: StoredAudit
    releases: Releases
    settings: dict[str, Any]  # today's, as an audit records them
    remeasured: dict[Threat, Result] = field(default_factory=dict)
    # The breaking budgets, of the baseline's release and of today's.
    old_searches: list[dict[str, Any]] = field(default_factory=list)
    new_searches: Sequence[BreakingBudget] = ()

    @cached_property
    def number(self) -> int | None:
        """Where the baseline's newest release stands among today's, if it is still there."""
        numbers = reversed(range(len(self.releases)))
        return next((n for n in numbers if self._is_the_stored_one(n)), None)

    def _is_the_stored_one(self, number: int) -> bool:
        # Read another way, the release that ships would be compared with itself.
        is_read_anew = number == len(self.releases) - 1 and not self._is_same_reading
        return self.releases.open(number).as_fed == self.stored.newest.as_fed and not is_read_anew

    @property
    def _is_same_reading(self) -> bool:
        head = self.releases.open(-1).head
        return self.stored.newest.reading == (head.problem_type, head.threshold)

    def knows(self, goal: Goal) -> bool:
        """Whether that release could have been attacked for it. True if that can't be told."""
        classes, outputs = self.stored.newest.classes_sha256, self.releases.outputs
        alike = [own for own in outputs if own.sha256 == classes]
        if not alike and self.number is not None:  # a class has been renamed
            alike = [outputs[self.number]]
        return not alike or alike[0].can_serve(goal.classes)

    def earlier(self, threat: Threat) -> Result | None:
        """What to compare with. The claim itself checks the images."""
        old = self.stored.result_for(threat)
        if threat in self.remeasured or old is None:
            return self.remeasured.get(threat)
        return old if self._is_same_reading and self._is_same_attacker(threat, old) else None

    def weakest_of(self, threats: Sequence[Threat]) -> Result | None:
        return weakest(map(self.earlier, threats))

    def _is_same_attacker(self, threat: Threat, old: Result) -> bool:
        has_judged = len(old.models) == 1 and (threat.is_direct or len(self.releases) == 1)
        if not has_judged and old.models[0].sha256 != self.releases.open(0).file.sha256:
            return False
        parts = ["attack", "attack_images"] if threat.constraint.is_universal else ["attack"]
        for part in parts:
            then, now = self.stored.settings.get(part, {}), self.settings[part]
            names = (then.keys() & now.keys()) - _NO_PART_OF_THE_ATTACKER
            if any(then[name] != now[name] for name in names):
                return False
        return True

    def asks_less(self, threats: Sequence[Threat]) -> bool:
        """Whether the baseline's search had goals that today's lacks."""
        asked = {question_of(threat.at(1)) for threat in threats}
        return any(
            question_of(old.threat.at(1)) not in asked for old in self.stored.results.values()
        )

    def budgets(self, search: dict[str, Any]) -> tuple[Budget | None, Budget | None]:
        """Then and now, for the search that has those facts."""

        def among(searches: Sequence[dict[str, Any]]) -> Budget | None:
            for own in searches:
                if all(own[name] == search[name] for name in _NAMING_A_SEARCH & search.keys()):
                    return Budget(own["breaking_eps"], own["is_whole"])
            return None

        return among(self.old_searches), among([own.content() for own in self.new_searches])
