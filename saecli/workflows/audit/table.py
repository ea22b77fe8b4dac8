"""What an audit has measured so far, and the figures that follow from it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from saecli.evaluation.gate import limit_status
from saecli.evaluation.result import Result
from saecli.evaluation.settings import Gate
from saecli.threats.threat import Threat
from saecli.workflows.audit.ensemble import Member

FINALISTS = 3


class Case(NamedTuple):
    """One stage of one attack. A later stage goes on from the one before."""

    threat: Threat
    member: Member
    stage: int = 0

    @property
    def steps(self) -> int:
        return self.member.stages[self.stage]

    @property
    def new_steps(self) -> int:
        """An attack on each image keeps nothing between stages, so it starts again."""
        goes_on = self.stage > 0 and self.threat.constraint.is_learned
        return self.steps - goes_on * self.member.stages[self.stage - 1]


class Row(NamedTuple):
    case: Case  # of another threat, if the perturbation is borrowed
    look: int  # a later look has more images
    result: Result


def peak(result: Result, gate: Gate) -> float:
    return max(model.asr for model in gate.judged(result.models))


def figures(result: Result, gate: Gate) -> list[tuple[float, float | None]]:
    """Those that matter, each with its limit. Without a limit, both do."""
    both = [(peak(result, gate), gate.max_asr), (result.sasr, gate.max_sasr)]
    limited = [figure for figure in both if figure[1] is not None]
    return limited or both[: 1 if gate.judge == "last" else 2]


def is_well_beyond(result: Result, gate: Gate) -> bool:
    """Far enough for the next look, whose interval is a third to a half as wide, to show it."""
    worst = max(gate.judged(result.models), key=lambda model: model.asr)
    both = [
        (worst.asr, worst.asr_interval, gate.max_asr),
        (result.sasr, result.sasr_interval, gate.max_sasr),
    ]
    return any(
        limit is not None and value - limit > (value - low) / 3 for value, (low, _), limit in both
    )


@dataclass
class Evidence:
    """One threat's. It never vouches for another."""

    threat: Threat
    members: list[Member]
    rows: list[Row] = field(default_factory=list)
    unbounded_asr: float | None = None  # of an attack with no limit on δ

    def progress(self, member: Member) -> list[Row]:
        """A row for each stage that it has run, all on the same images."""
        made = self.threat, member
        return [row for row in self.rows if row.look == 0 and row.case[:2] == made]

    def latest(self, case: Case) -> Row | None:
        return next((row for row in reversed(self.rows) if row.case == case), None)

    def failures(self, gate: Gate) -> list[Row]:
        return [row for row in self.rows if limit_status(row.result, gate) == "failed"]

    def widest(self) -> list[Row]:
        """Those on the most images."""
        look = max((row.look for row in self.rows), default=0)
        return [row for row in self.rows if row.look == look]

    def finalists(self, gate: Gate) -> list[Row]:
        """The best by each figure. Under a limit, also runners-up that may yet be beyond it."""
        rows = sorted(self.widest(), key=lambda row: -peak(row.result, gate))
        best = [
            max(rows, key=lambda row: row.result.sasr),
            max(rows, key=lambda row: row.result.models[-1].asr),
        ]
        open_rows = [row for row in rows if limit_status(row.result, gate) == "inconclusive"]
        chosen = [rows[0], *best, *open_rows[:FINALISTS]]
        return list({row.result.perturbation_sha256: row for row in chosen}.values())
