"""Which threats an audit asks about, and which case each needs next. It opens no model."""

from collections.abc import Sequence
from typing import NamedTuple

from saecli.evaluation.matching import Outputs
from saecli.evaluation.settings import Gate
from saecli.threats.channel import Channel
from saecli.threats.constraints import Constraint
from saecli.threats.goals import Goal
from saecli.threats.threat import Knowledge, Threat
from saecli.workflows.audit.ensemble import Member
from saecli.workflows.audit.table import Case, Evidence, figures

LEVEL_GAIN = 0.02  # a doubling of the steps that adds less has stopped raising the figure
DOUBLINGS_AHEAD = 2


def threats_for(
    goals: Sequence[Goal],
    constraints: Sequence[Constraint],
    channel: Channel,
    releases: Sequence[Outputs],
    is_informed: bool,
) -> list[Threat]:
    """A goal is attacked by each attacker whose release has it."""
    return [
        Threat(
            knowledge=Knowledge(
                release=release,
                is_informed=is_informed and constraint.is_learned and not goal.on_own_images,
            ),
            goal=goal,
            constraint=constraint,
            channel=channel,
        )
        for goal in goals
        for constraint in constraints
        for release, outputs in (("first", releases[0]), ("judged", releases[-1]))
        if any(map(outputs.has_learned, goal.classes))
    ]


class Standing(NamedTuple):
    """How far one attack has come."""

    member: Member
    stages: int  # that it has run
    gain: float  # by its last doubling, if more of that could matter
    is_due: bool  # it hasn't had the steps that it gets whatever its figure

    @property
    def steps(self) -> int:
        return self.member.stages[self.stages - 1] if self.stages else 0

    @property
    def wants_more(self) -> bool:
        return self.stages < len(self.member.stages) and (self.is_due or self.gain > 0)


def standings(evidence: Evidence, gate: Gate) -> list[Standing]:
    measured = [figures(row.result, gate) for row in evidence.rows if row.look == 0]
    best = [max(value for value, _ in column) for column in zip(*measured, strict=True)]
    entries, has_leader = [], False
    for member in evidence.members:
        history = [figures(row.result, gate) for row in evidence.progress(member)]
        due, gain = _due_steps(member), 0.0
        for top, column in zip(best, zip(*history, strict=True), strict=False):
            values, limit = [value for value, _ in column], column[0][1]
            gain = max(gain, _gain_that_matters(values, top, limit))
            if max(values) >= top and not has_leader:
                has_leader, is_near = True, top > (limit or 0) / 2 and top < 1
                due = max(due, member.leader_steps if is_near else member.usual_steps // 2)
        stages = len(history)
        if _may_carry_over(evidence, member, gate):
            due = max(due, member.stages[stages - 1] + 1)
        is_due = stages < member.stages_to_reach(due)
        entries.append(Standing(member, stages, gain, is_due))
    return entries


def _due_steps(member: Member) -> int:
    return max(member.due_steps, member.fewest_steps)


def _may_carry_over(evidence: Evidence, member: Member, gate: Gate) -> bool:
    """Later releases may give way all at once, while it still gains on the one that it attacks."""
    rates = [row.result.models[0].asr for row in evidence.progress(member)]
    limits = [limit for limit in (gate.max_asr, gate.max_sasr) if limit is not None]
    if len(rates) < 2 or rates[-1] <= min(limits, default=1):
        return False
    best = max(row.result.models[0].asr for row in evidence.rows if row.look == 0)
    return rates[-1] >= max(best, max(rates[:-1]) + LEVEL_GAIN)


def _gain_that_matters(values: list[float], best: float, limit: float | None) -> float:
    """Zero unless going on like that would raise the threat's figure, or bring it to the limit."""
    gain = values[-1] - max(values[:-1], default=values[-1])
    reach = min(1, values[-1] + DOUBLINGS_AHEAD * gain)
    may_raise = gain >= LEVEL_GAIN and reach >= best + LEVEL_GAIN
    may_cross = gain > 0 and limit is not None and best <= limit < min(1, reach + LEVEL_GAIN)
    return gain if may_raise or may_cross else 0


def due_cases(evidence: Evidence) -> list[Case]:
    """Those that `next_case` gives whatever the figures are, and in its order."""
    cases = [
        Case(evidence.threat, member, stage)
        for member in evidence.members
        for stage in range(member.stages_to_reach(_due_steps(member)))
    ]
    return sorted(cases, key=lambda case: case.stage - case.member.head_start)


def next_case(evidence: Evidence, gate: Gate) -> Case | None:
    """Every attack gets a short stage before any gets a long one."""
    if not (waiting := [entry for entry in standings(evidence, gate) if entry.wants_more]):
        return None
    chosen = min(waiting, key=lambda entry: entry.stages - entry.member.head_start)
    return Case(evidence.threat, chosen.member, chosen.stages)
