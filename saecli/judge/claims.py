"""What a pass must prove: a claim for each limit, goal and release that the user asked about."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from cil_export.common.errors import InputError
from saecli.common.budget import flag_of
from saecli.common.intervals import Interval
from saecli.evaluation.result import Result, Status
from saecli.judge.gate import ACCURACY, BOUNDS, Bound, Gate, Limits
from saecli.threats.goals import GOALS
from saecli.threats.threat import Threat


class Figure(NamedTuple):
    value: float
    interval: Interval


@dataclass(frozen=True, eq=False)
class Claim:
    """That an attack's rate on one release stays within a limit. Other kinds read other figures."""

    setting: str
    limit: float
    threat: Threat | None  # only its evidence counts. None: that of the clean images
    release: int | None  # counted from the end, so the newest is −1. None: the mean of all
    release_name: str | None = None
    obstacle: str | None = None  # why no evidence can ever arrive
    needs_newest: bool = False  # it is about whichever release ships, so the order must be known
    since: int | None = field(default=None, kw_only=True)  # the release that it is compared with

    is_change: ClassVar[bool] = False  # then it needs all the images, and all the attacks
    states_limit: ClassVar[bool] = True  # as a rate

    @property
    def is_floor(self) -> bool:
        return BOUNDS.get(self.setting) is Bound.FLOOR

    @property
    def quantity(self) -> str:
        assert self.threat
        return self.threat.goal.rate if self.release else "SASR"

    @property
    def subject(self) -> str:
        words = [self.quantity]
        if self.threat and self.threat.goal.subject:
            words.append(self.threat.goal.subject)
        if self.release_name:
            words.append(f"on {self.release_name}")
        if self.threat:
            words.append(self.threat.constraint.title)
        if self.threat and self.threat.is_direct:
            words.append("under the direct attack")
        return " ".join(words)

    @property
    def highest_rate(self) -> float | None:
        """That an attack may reach, if the claim limits one."""
        return None if self.is_floor else self.limit

    def figure(self, result: Result) -> Figure | None:
        if self.release is None:
            return Figure(result.sasr, result.sasr_interval)
        model = result.models[self.release]
        return Figure(model.asr, model.asr_interval)

    def status(self, result: Result) -> Status:
        """By the figure alone: its whole interval must be on one side of the limit."""
        figure = self.figure(result)
        if figure is None:
            return "inconclusive"
        beyond = [
            end < self.limit if self.is_floor else end > self.limit for end in figure.interval
        ]
        if all(beyond):
            return "failed"
        return "inconclusive" if any(beyond) else "passed"

    def describe(self, result: Result) -> str:
        figure, status = self.figure(result), self.status(result)
        if figure is None:
            return f"{self.subject} wasn't measured."
        bound = f"the {'minimum' if self.is_floor else 'maximum'} of {100 * self.limit:g}%"
        relation = {
            "passed": f"which meets {bound}",
            "failed": f"which is {'below' if self.is_floor else 'above'} {bound}",
            "inconclusive": f"too close to {bound} to tell. More images would narrow it",
        }[status]
        low, high = figure.interval
        return (
            f"{self.subject} is {figure.value:.1%} (95% interval {low:.1%} to {high:.1%}), "
            f"{relation}."
        )


class Survival(Claim):
    """That enough images are left which the attack doesn't hit."""

    @property
    def quantity(self) -> str:
        assert self.threat
        return self.threat.goal.remainder

    @property
    def highest_rate(self) -> float:
        return 1 - self.limit

    def figure(self, result: Result) -> Figure:
        newest = result.models[-1]
        low, high = newest.asr_interval
        return Figure(1 - newest.asr, (1 - high, 1 - low))


class CleanAccuracy(Claim):
    quantity = "Clean accuracy"

    def figure(self, result: Result) -> Figure | None:
        model = result.models[self.release or 0]
        if model.clean_accuracy is None or model.clean_interval is None:
            return None
        return Figure(model.clean_accuracy, model.clean_interval)


@dataclass(frozen=True, eq=False)
class Measured(Claim):
    """On a figure that no result holds, such as what retraining has changed."""

    about: str = ""
    found: Figure | None = None
    detail: str = ""
    bound: Bound = Bound.CEILING

    @property
    def is_floor(self) -> bool:
        return self.bound is Bound.FLOOR

    @property
    def subject(self) -> str:
        return self.about

    def figure(self, result: Result) -> Figure | None:
        return self.found

    def describe(self, result: Result) -> str:
        return self.detail


class MeasuredChange(Measured):
    is_change = True


def accuracy_claims(gate: Gate, names: Sequence[str]) -> list[Claim]:
    limit = gate.min_clean_accuracy
    if limit is None:
        return []
    first = -1 if gate.judge == "last" else -len(names)
    return [CleanAccuracy(ACCURACY, limit, None, n, names[n]) for n in range(first, 0)]


def rate_claims(
    threat: Threat, settings: Iterable[str | None], gate: Gate, names: Sequence[str]
) -> list[Claim]:
    """For those of the goal's limit `settings` that are set. `names` are the releases'."""
    claims, limits = [], gate.limits
    for setting in settings:
        if setting is None or setting not in limits:
            continue
        limit = limits[setting]
        if setting == threat.goal.direct_limit:
            kind = Survival if BOUNDS[setting] is Bound.FLOOR else Claim
            claims.append(kind(setting, limit, threat, -1, names[-1], needs_newest=True))
        elif setting in threat.goal.mean_limits:
            claims.append(Claim(setting, limit, threat, None))
        else:
            claims += [Claim(setting, limit, threat, n, names[n]) for n in gate.judged(len(names))]
    return claims


def require_a_claim_for_each(limits: Limits, claims: Iterable[Claim], remedy: str) -> None:
    """A limit that judges nothing would read as a pass. `remedy` may name the goal's {flag}."""
    for setting in sorted(limits.keys() - {claim.setting for claim in claims}):
        goal = next(g for g in GOALS if setting in (g.limit, g.direct_limit, *g.mean_limits))
        raise InputError(f"{flag_of(setting)} would judge nothing: {remedy.format(flag=goal.flag)}")
