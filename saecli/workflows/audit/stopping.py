"""When an attack stops. It opens no model.

Every attack takes its fewest steps. The strongest takes its full steps, unless its rate is under
half of the limit. After that, an attack doubles its steps for as long as its last doubling gained
enough that two more could take it to the limit, or clearly past the best rate so far.
"""

from typing import NamedTuple

from saecli.workflows.audit.ensemble import Member
from saecli.workflows.audit.evidence import Case, ThreatEvidence, Watched

CLEAR_GAIN = 0.02
DOUBLINGS_AHEAD = 2


class AttackProgress(NamedTuple):
    member: Member
    stages: int  # that it has run
    is_owed_steps: bool  # its fewest, or its full ones
    gain: float  # by its last doubling, if more of that could matter

    @property
    def steps(self) -> int:
        return self.member.stages[self.stages - 1] if self.stages else 0

    @property
    def goes_on(self) -> bool:
        return self.stages < len(self.member.stages) and (self.is_owed_steps or self.gain > 0)


def progress_of(evidence: ThreatEvidence) -> list[AttackProgress]:
    # Not borrowed ones, so that an attack takes the same steps whatever the store holds.
    results = [row.result for row in evidence.own() if not row.sample]
    best = [(rate, max(map(rate.of, results), default=0)) for rate in evidence.watched]
    # Later releases may give way all at once, while δ still gains on the one that it attacks.
    own = Watched([0], None)
    best_on_own = max(map(own.of, results), default=0)
    if any(rate.limit is not None and best_on_own > rate.limit for rate, _ in best):
        best.append((own, best_on_own))
    progress, leader = [], _leader(evidence)
    for member in evidence.members:
        history = [row.result for row in evidence.progress(member)]
        gain = max(_gain(list(map(rate.of, history)), top, rate.limit) for rate, top in best)
        owed = max(member.fewest_steps, member.full_steps if member == leader else 0)
        is_owed_steps = len(history) < member.stages_to_reach(owed)
        progress.append(AttackProgress(member, len(history), is_owed_steps, gain))
    return progress


def next_case(evidence: ThreatEvidence) -> Case | None:
    """Every attack gets its fewest steps before any gets more."""
    waiting = [attack for attack in progress_of(evidence) if attack.goes_on]
    short = [a for a in waiting if a.stages < a.member.stages_to_reach(a.member.fewest_steps)]
    if not waiting:
        return None
    chosen = (short or waiting)[0]
    return Case(evidence.threat, chosen.member, chosen.stages)


def share_done(evidence: ThreatEvidence) -> float:
    """Of the stages that its attacks are known to need."""
    attacks = progress_of(evidence)
    due = [
        max(a.stages + a.goes_on, a.member.stages_to_reach(a.member.fewest_steps)) for a in attacks
    ]
    steps = sum(attack.member.stages[last - 1] for attack, last in zip(attacks, due, strict=True))
    return sum(attack.steps for attack in attacks) / max(1, steps)


def _leader(evidence: ThreatEvidence) -> Member | None:
    """The strongest attack, if its exact rate matters."""
    rows = [(member, row) for member in evidence.members for row in evidence.progress(member)]
    for rate in evidence.watched if rows else ():
        member, top = max(rows, key=lambda pair: rate.of(pair[1].result))
        if (rate.limit or 0) / 2 < rate.of(top.result) < 1:
            return member
    return None


def _gain(values: list[float], best: float, limit: float | None) -> float:
    """Zero unless going on like that would raise the best rate, or bring it to the limit."""
    if len(values) < 2:
        return 0
    gain = values[-1] - max(values[:-1])
    reach = min(1, values[-1] + DOUBLINGS_AHEAD * gain)
    may_lead = gain >= CLEAR_GAIN and reach >= best + CLEAR_GAIN
    may_cross = gain > 0 and limit is not None and best <= limit < min(1, reach + CLEAR_GAIN)
    return gain if may_lead or may_cross else 0
