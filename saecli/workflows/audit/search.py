"""The breaking budget: the smallest ε at which an attacker gets beyond a limit."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

from cil_export.common.events import Message
from saecli.attacks.loop import alone
from saecli.workflows.audit.evidence import Case, Row, ThreatEvidence
from saecli.workflows.audit.run import Run
from saecli.workflows.audit.settings import LARGEST_SEARCHED

BROKEN_RATE = 0.5  # where there is no limit
PROBED_GOALS = 3


@dataclass
class Search:
    """For one attacker and one kind of goal.

    Short attacks, each going on from the best δ so far, bisect down to a budget that breaks it.
    They can't show that a budget holds, so every goal then gets every attack one level lower.
    """

    run: Run
    work: list[ThreatEvidence]  # one for each goal, at any budget
    is_thorough: bool  # otherwise no claim is about this attacker, who gets only short attacks
    tried: dict[int, tuple[ThreatEvidence, Row]] = field(default_factory=dict)  # the strongest
    is_whole: bool = False  # no smaller budget breaks it

    @property
    def limit(self) -> float | None:
        limits = (claim.highest_rate for claim in self.work[0].claims)
        return next((limit for limit in limits if limit is not None), None)

    @property
    def breaking_eps(self) -> int | None:
        broken = (eps for eps, (own, row) in self.tried.items() if self._is_broken(own, row))
        return min(broken, default=None)

    def rate(self, eps: int) -> float:
        """An attack within a smaller budget is within this one too."""
        return max(own.highest(row.result) for at, (own, row) in self.tried.items() if at <= eps)

    def carry_out(self) -> None:
        for evidence in self.work:
            if not evidence.rows:  # so that the goals can be ranked
                alone(self.run.begin(evidence))
            self._note(evidence)
        self.work = sorted(self.work, key=self._strength, reverse=True)
        while True:
            self._bisect()
            eps = (self.breaking_eps or LARGEST_SEARCHED + 1) - 1
            if not (self.is_thorough and eps and self._breaks_in_full(eps)):
                break
        self.is_whole = self.is_thorough or self.breaking_eps == 1

    def _bisect(self) -> None:
        """Success goes with the ratio of two budgets, and not with their difference."""
        low = 0
        if self.breaking_eps is None and not self._breaks_briefly(LARGEST_SEARCHED):
            return
        while (self.breaking_eps or 0) - low > 1:
            high = self.breaking_eps or 0
            middle = min(max(round(math.sqrt(max(low, high / 4) * high)), low + 1), high - 1)
            if not self._breaks_briefly(middle):
                low = middle

    def _breaks_briefly(self, eps: int) -> bool:
        for goal in self.work[:PROBED_GOALS]:
            evidence, member = self._at(goal, eps), goal.members[0]
            source = self.tried.get(self.breaking_eps or 0)
            start = source[1] if source and source[0].threat.goal == goal.threat.goal else None
            if start and evidence.threat.constraint.is_universal:
                name = f"{member.name}, from the δ of ε {start.result.eps}"
                probe = member._replace(name=name, stages=member.stages[1:2] or member.stages)
                alone(self.run.try_case(evidence, Case(evidence.threat, probe), start))
                self.run.consult(evidence)
            else:
                alone(self.run.begin(evidence))
            if self._note(evidence):
                return True
        return False

    def _breaks_in_full(self, eps: int) -> bool:
        for goal in list(self.work):
            evidence = self._at(goal, eps)
            while alone(self.run.advance(evidence, partial(self._is_broken, evidence))):
                pass
            if not self._note(evidence):
                self.run.narrow(evidence, uses_all_images=False)
            if self._note(evidence):
                self.work.sort(key=lambda each: each is not goal)
                return True
        attacker = self.work[0].threat.knowledge.attacker
        self.run.clock(Message(f"Searching: at ε {eps}, every {attacker} attack falls short."))
        return False

    def _at(self, goal: ThreatEvidence, eps: int) -> ThreatEvidence:
        """With the same limits. They only steer the search, and are no part of the verdict."""
        evidence = self.run.evidence(goal.threat.at(eps))
        if not evidence.claims:
            limited = [claim for claim in goal.claims if claim.highest_rate is not None]
            evidence.claims = [replace(claim, threat=evidence.threat) for claim in limited]
        return evidence

    def _note(self, evidence: ThreatEvidence) -> bool:
        """Whether it is broken."""
        eps, before = evidence.threat.constraint.eps, self.breaking_eps
        candidates = [(evidence, row) for row in evidence.rows]
        candidates += [self.tried[eps]] if eps in self.tried else []
        if candidates:
            self.tried[eps] = max(candidates, key=lambda pair: self._harm(*pair))
        if self.breaking_eps != before:
            attacker = evidence.threat.knowledge.attacker
            self.run.clock(Message(f"Searching: at ε {eps}, the {attacker} attack breaks it."))
        return any(self._is_broken(evidence, row) for row in evidence.rows)

    def _is_broken(self, evidence: ThreatEvidence, row: Row) -> bool:
        """On all the images the rate itself counts, or having few would raise the budget."""
        if self.limit is None:
            return evidence.highest(row.result) >= BROKEN_RATE
        limited = [rate for rate in evidence.watched if rate.limit is not None]
        is_beyond = any(rate.of(row.result) > (rate.limit or 0) for rate in limited)
        return evidence.fails(row.result) or (is_beyond and row.sample == len(self.run.benches) - 1)

    def _harm(self, evidence: ThreatEvidence, row: Row) -> tuple[bool, float]:
        return self._is_broken(evidence, row), evidence.highest(row.result)

    def _strength(self, evidence: ThreatEvidence) -> tuple[bool, float]:
        return max((self._harm(evidence, row) for row in evidence.rows), default=(False, 0))
