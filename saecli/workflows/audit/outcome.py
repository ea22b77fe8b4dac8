"""What an audit found."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from saecli.evaluation.result import FORMAT, Check, ModelResult, Recalls, Result, Status, worst
from saecli.judge.gate import Gate
from saecli.threats.goals import WrongAnswer
from saecli.threats.threat import Threat


@dataclass(frozen=True)
class WorstCase:
    """Of one attacker, one kind of goal and one constraint, over all the goals of that kind."""

    result: Result  # of the δ that does most to a judged release
    release: ModelResult
    classes: tuple[str, ...]
    claims: tuple[Check, ...]  # on limits, worst first
    is_bound: bool  # attacks were left out, which might have raised the rate
    through_jpeg: float | None = None  # the rate of that δ, as it is, at JPEG quality 75

    @property
    def threat(self) -> Threat:
        return self.result.threat

    @property
    def status(self) -> Status | None:
        return self.claims[0].status if self.claims else None

    def content(self) -> dict[str, Any]:
        return {
            "threat": self.threat.model_dump(mode="json"),
            "atlas": list(self.threat.techniques),
            "release": self.release.path,
            "rate": self.release.asr,
            "interval": self.release.asr_interval,
            "lower_bound": self.is_bound,
            "limit": self.claims[0].limit if self.claims else None,
            "status": self.status,
            "classes": self.classes,
            "through_jpeg_75": self.through_jpeg,
        }


@dataclass(frozen=True)
class BreakingBudget:
    threat: Threat
    limit: float | None
    eps: int | None  # None if no budget was seen to break it
    is_whole: bool  # or a smaller budget may do
    points: tuple[tuple[float, Result], ...]  # the highest rate at each budget, smallest first

    @property
    def attacker(self) -> str:
        return "direct" if self.threat.is_direct else "inherited"

    def content(self) -> dict[str, Any]:
        return {
            "attacker": self.attacker,
            "goal": self.threat.goal.kind,
            "constraint": self.threat.constraint.kind,
            "limit": self.limit,
            "breaking_eps": self.eps,
            "is_whole": self.is_whole,
            "points": [{"eps": r.eps, "rate": rate, "target": r.target} for rate, r in self.points],
        }


def smaller_budgets(
    searches: Sequence[BreakingBudget], others: Sequence[BreakingBudget]
) -> tuple[BreakingBudget, ...]:
    """Of two readings of the head. The second's is never whole, so that no baseline keeps it."""
    found = {(own.attacker, own.threat.goal.kind): own for own in searches}
    for other in others:
        own = found.get(kind := (other.attacker, other.threat.goal.kind))
        if own and other.eps and other.eps < (own.eps or math.inf):
            found[kind] = replace(other, is_whole=False)
    return tuple(found.values())


@dataclass(frozen=True)
class Audit:
    claims: tuple[Check, ...]  # all that was asked, judged; worst first
    blockers: tuple[Check, ...]  # the sanity checks that keep claims from holding
    models: tuple[ModelResult, ...]  # without δ
    gate: Gate
    settings: dict[str, Any]
    results: tuple[Result, ...] = ()  # the δ that lasts best for each goal and budget, worst first
    direct: tuple[Result, ...] = ()  # likewise, against the newest release itself
    worst_cases: tuple[WorstCase, ...] = ()
    covered: tuple[str, ...] = ()  # the goals that got every attack that they needed
    uncovered: tuple[str, ...] = ()  # those that were asked about, and didn't
    searches: tuple[BreakingBudget, ...] = field(default=())
    recalls: tuple[Recalls, ...] = ()  # of the last releases
    baseline_recalls: Recalls | None = None

    @property
    def status(self) -> Status | None:
        """None without a gate."""
        return worst(claim.status for claim in self.claims) if self.claims else None

    @property
    def breaking_eps(self) -> dict[str, int | None]:
        """By attacker, the smallest over its goals. Only a whole search can give None."""
        budgets: dict[str, int | None] = {}
        for attacker in dict.fromkeys(search.attacker for search in self.searches):
            own = [search for search in self.searches if search.attacker == attacker]
            found = [search.eps for search in own if search.eps]
            if found or all(search.is_whole for search in own):
                budgets[attacker] = min(found, default=None)
        return budgets

    @property
    def robust_accuracy(self) -> dict[str, float]:
        """Of the newest release, by attacker. Of several budgets, the largest counts."""
        accuracies: dict[str, float] = {}
        for attacker, results in (("direct", self.direct), ("inherited", self.results)):
            for result in results:
                if isinstance(result.threat.goal, WrongAnswer) and result.support:
                    accuracy = round(1 - result.support.highest_asr[-1], 9)
                    accuracies[attacker] = min(accuracy, accuracies.get(attacker, 1))
        return accuracies

    def content(self) -> dict[str, Any]:
        claims = [claim.model_dump(mode="json") for claim in self.claims]
        content: dict[str, Any] = {
            "format": FORMAT,
            "status": self.status,
            "claims": claims,
            "blockers": [check.model_dump(exclude_defaults=True) for check in self.blockers],
            "baseline": [claim for claim in claims if claim["name"] == "baseline"],
            "questions": [case.content() for case in self.worst_cases],
            "classes": self.models[0].classes,
            "covered": self.covered,
            "uncovered": self.uncovered,
        }
        if self.robust_accuracy:
            content["robust_accuracy"] = self.robust_accuracy
        if self.searches:
            content["breaking_eps"] = self.breaking_eps
            content["searches"] = [search.content() for search in self.searches]
        return content | {
            "settings": self.settings,
            "recalls": [own.model_dump(mode="json") for own in self.recalls],
            "results": [result.model_dump(mode="json") for result in self.results],
            "direct": [result.model_dump(mode="json") for result in self.direct],
        }

    def to_json(self) -> str:
        return json.dumps(self.content(), indent=1) + "\n"


def overall_status(audits: Mapping[str, Audit]) -> Status | None:
    statuses = [audit.status for audit in audits.values() if audit.status]
    return worst(statuses) if statuses else None


def defenses_json(audits: Mapping[str, Audit]) -> str:
    each = {name: audit.content() for name, audit in audits.items()}
    content = {"format": FORMAT, "status": overall_status(audits), "defenses": each}
    return json.dumps(content, indent=1) + "\n"
