"""What an audit has measured for one threat. It never vouches for another."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from cil_export.common.images import Geometry, Size
from saecli.evaluation.result import Result
from saecli.judge.claims import Claim
from saecli.perturbations.base import AnyPerturbation
from saecli.threats.threat import Threat
from saecli.workflows.audit.ensemble import Member


class Case(NamedTuple):
    """One stage of one attack. A later stage goes on from the one before."""

    threat: Threat
    member: Member
    stage: int = 0

    @property
    def new_steps(self) -> int:
        return self.member.new_steps(self.stage)


class Held(NamedTuple):
    """A perturbation in the store, and what it took to make it."""

    source: Path | Case | AnyPerturbation
    threat: Threat  # that it was made for
    release: str | None = None  # the SHA-256 of the model that it read, if any
    pool: str | None = None  # the digest of the images that it trained on
    geometry: Geometry = Geometry()
    size: Size = (0, 0)
    started_from: tuple[str, ...] = ()  # the other models that its start had read


class Row(NamedTuple):
    case: Case | Held  # one of the threat's own attacks, or a borrowed perturbation
    sample: int  # which of the audit's growing samples of images it was measured on
    result: Result


class Watched(NamedTuple):
    """A rate that the attacks try to raise: the highest on some releases, or the mean on all."""

    releases: Sequence[int] | None
    limit: float | None

    def of(self, result: Result) -> float:
        if self.releases is None:
            return fmean(model.asr for model in result.models)
        return max(result.models[number].asr for number in self.releases)


@dataclass
class ThreatEvidence:
    threat: Threat
    members: list[Member]
    claims: list[Claim]
    judged: Sequence[int]  # the releases whose rate is reported, from the end
    rows: list[Row] = field(default_factory=list)
    sample: int = 0  # that the strongest perturbations have been measured on
    tried: set[object] = field(default_factory=set)  # the sources of what the store holds
    unbounded_rate: float | None = None  # of an attack with no limit on δ
    silent_share: float = 0  # of the attacker's images, which gave a universal attack no signal
    is_finished: bool = False
    cut_short: str = "The time ran out before its attacks were done. Repeat the command to go on."
    obstacle: str | None = None  # why it can't be attacked

    @property
    def watched(self) -> list[Watched]:
        """One for each limit. Without any, the highest rate and the mean."""
        by_setting: dict[str, list[Claim]] = {}
        for claim in self.claims:
            by_setting.setdefault(claim.setting, []).append(claim)
        watched = []
        for claims in by_setting.values():
            releases = [claim.release for claim in claims if claim.release]
            watched.append(Watched(releases or None, claims[0].highest_rate))
        highest = Watched(self.judged, None)
        return watched or ([highest, Watched(None, None)] if self.judged[1:] else [highest])

    def highest(self, result: Result) -> float:
        return Watched(self.judged, None).of(result)

    def fails(self, result: Result) -> bool:
        """A limit, that is. A comparison with a baseline waits for the full figure."""
        limited = (claim for claim in self.claims if claim.highest_rate is not None)
        return any(claim.status(result) == "failed" for claim in limited)

    def harm(self, result: Result) -> tuple[bool, float]:
        return self.fails(result), self.highest(result)

    def is_undecided(self, result: Result) -> bool:
        return any(claim.status(result) == "inconclusive" for claim in self.claims)

    def failures(self) -> list[Row]:
        return [row for row in self.rows if self.fails(row.result)]

    def on_sample(self, sample: int) -> list[Row]:
        return [row for row in self.rows if row.sample == sample]

    def own(self) -> list[Row]:
        """Of its own attacks. Only these show that it was attacked enough."""
        return [row for row in self.rows if isinstance(row.case, Case)]

    def progress(self, member: Member) -> list[Row]:
        """A row for each stage that it has run, all on the first sample."""
        return [row for row in self.on_sample(0) if _attack_of(row) == member]

    def standing(self) -> list[Row]:
        """Those that a verdict rests on."""
        return [*self.on_sample(self.sample), *self.failures()]

    def finalists(self) -> list[Row]:
        """The strongest by each rate, and each attack's best if it may yet be beyond a limit."""
        rows = self.on_sample(self.sample)
        if not self.threat.constraint.is_universal:  # its last row holds all the earlier ones
            last = self.on_sample(0)[-1]
            return [next((row for row in rows if row.case == last.case), last)]
        rates = [*self.watched, Watched(None, None), Watched([-1], None)]
        chosen = [max(rows, key=lambda row: rate.of(row.result)) for rate in rates]
        undecided = [row for row in rows if self.is_undecided(row.result)]
        undecided.sort(key=lambda row: self.highest(row.result))
        chosen += {_attack_of(row): row for row in undecided}.values()
        return list({row.case: row for row in chosen}.values())


def _attack_of(row: Row) -> object:
    return row.case.member if isinstance(row.case, Case) else row.case
