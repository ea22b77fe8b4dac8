"""Claims that a release is no worse than the one in a stored result or audit."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from cil_export.common.errors import InputError, reading
from cil_export.common.files import check_format
from saecli.common.inputs import read_text
from saecli.common.intervals import paired_difference, unpaired_difference, z_for
from saecli.common.names import NameIndex, listing, name_key
from saecli.evaluation.result import (
    FORMAT,
    MAX_FILE_BYTES,
    ModelResult,
    Recalls,
    Result,
    Status,
    unpack,
)
from saecli.judge.claims import Claim, Figure
from saecli.judge.gate import Gate
from saecli.judge.release_checks import is_guessing
from saecli.threats.threat import Threat

# An audit's attacks differ from run to run, so it can't show that a rate didn't rise at all. Its
# pass shows that the rise is less than this far beyond the tolerance.
AUDIT_SLACK = 0.1
_PIPELINE_FIELDS = {"sha256", "preprocessing", "geometry", "defense", "threshold", "classes_sha256"}
CLEAR_FALL = 0.2  # of a breaking budget. A fall of one level is never clear
NOT_COMPARABLE = (
    "The baseline has no figure for these images, classes, attacks and reading of the head, and "
    "its release isn't here to measure as it was. Keep that release among the models, or store a "
    "new baseline."
)


@dataclass(frozen=True, eq=False)
class Rise(Claim):
    """That a rate has risen by no more than `limit`."""

    earlier: Callable[[], Result | None] = lambda: None
    earlier_release: int = -1
    comparisons: int = 1  # in the whole gate. Together they fail by chance one time in twenty
    slack: float = 0

    is_paired = True  # with the same question's figure in the baseline
    is_change = True
    highest_rate = None

    @property
    def quantity(self) -> str:
        return f"The rise in {super().quantity}"

    def figure(self, result: Result, miss: float = 0.05) -> Figure | None:
        """On the images that count for both. None unless both sides answer the same question.

        Images get harder to move once their class is learned, which could pay for a rise on the
        rest. So those of the earlier release's classes are taken alone, if they show more.
        """
        old, new = self.earlier(), result.models[self.release or -1]
        if old is None or not _can_be_paired(old, self.earlier_release, result, new):
            return None
        then = old.models[self.earlier_release]
        hits, counted = _hits(result, new)
        old_hits, old_counted = _hits(old, then, takes_highest=True)
        shared = counted & old_counted
        parts = [shared]
        if then.learned and then.classes_sha256 != new.classes_sha256:
            parts.append(shared & unpack(then.learned, old.images))
        pairs = [(hits[part], old_hits[part]) for part in parts if part.any()]
        if not pairs:
            return None
        hits, old_hits = max(pairs, key=lambda pair: pair[0].mean() - pair[1].mean())
        if is_same_release(new, then) and (hits == old_hits).all():
            return Figure(0, (0, 0))  # the very same measurement, so no sampling error
        z = z_for(miss / len(parts))
        return Figure(float(hits.mean() - old_hits.mean()), paired_difference(hits, old_hits, z))

    def status(self, result: Result) -> Status:
        old, figure = self.earlier(), self.figure(result)
        shared = self.figure(result, 0.05 / self.comparisons)
        if not (old and figure and shared):
            return "inconclusive"
        if shared.interval[0] > self.limit and not old.lower_bound:
            return "failed"
        is_within = figure.value <= self.limit and figure.interval[1] <= self.limit + self.slack
        return "passed" if is_within else "inconclusive"

    def describe(self, result: Result) -> str:
        old, figure = self.earlier(), self.figure(result)
        if not (old and figure):
            return f"{self.subject} is unknown. {NOT_COMPARABLE}"
        low, high = figure.interval
        text = (
            f"{self.subject} is {100 * figure.value:+.1f} points (95% interval {100 * low:+.1f} to "
            f"{100 * high:+.1f}) since {old.name_of(old.models[self.earlier_release])}. "
            f"A rise of {100 * self.limit:g} is allowed."
        )
        if self.status(result) != "inconclusive":
            return text
        if old.lower_bound:
            return f"{text} The baseline's attacks were cut short. Store a new one."
        return f"{text} More images would narrow it."


class RiseOfNewTarget(Rise):
    """The attacker chooses the target, so a new one is compared with the baseline's weakest."""

    is_paired = False

    @property
    def subject(self) -> str:
        old = self.earlier()
        return super().subject + (
            f", beside {old.threat.goal.title} in the baseline" if old else ""
        )

    def figure(self, result: Result, miss: float = 0.05) -> Figure | None:
        """Each target has its own images, so the two can't be paired."""
        old, hits = self.earlier(), _own_hits(result)
        if old is None or not len(hits):
            return None
        return Figure(*unpaired_difference(hits, _own_hits(old), z_for(miss)))


def weakest(results: Iterable[Result | None]) -> Result | None:
    rates = [(old, hits.mean()) for old in results if old and len(hits := _own_hits(old))]
    return max(rates, key=lambda pair: pair[1])[0] if rates else None


def _own_hits(result: Result) -> np.ndarray:
    """On its newest release's classes. Other images are easier to move, which could hide a rise."""
    model = result.models[-1]
    hits, counted = _hits(result, model, takes_highest=True)
    return hits[counted & unpack(model.learned, result.images)] if model.learned else hits[:0]


class Budget(NamedTuple):
    """What a search found."""

    eps: int | None  # that breaks the limit. None if no searched one does
    is_whole: bool  # or a smaller one may do


@dataclass(frozen=True, eq=False)
class Fall(Claim):
    """That a breaking budget hasn't clearly fallen. `limit` is the largest ε that is searched."""

    budgets: Callable[[], tuple[Budget | None, Budget | None]] = lambda: (None, None)

    is_change = True
    states_limit = False
    highest_rate = None

    @property
    def subject(self) -> str:
        assert self.threat
        return (
            f"The {'direct' if self.threat.is_direct else 'inherited'} attacker's breaking budget"
        )

    def figure(self, result: Result) -> None:
        return None

    def status(self, result: Result) -> Status:
        old, new = self.budgets()
        if not (old and new):
            return "inconclusive"
        before, after = (budget.eps or self.limit + 1 for budget in (old, new))
        if before - after > max(1, CLEAR_FALL * before):
            return "failed"
        return "passed" if new.is_whole else "inconclusive"

    def describe(self, result: Result) -> str:
        old, new = self.budgets()
        if old is None:
            return f"{self.subject} can't be compared. {NOT_COMPARABLE}"
        if new is None or self.status(result) == "inconclusive":
            return (
                f"{self.subject} wasn't searched as in the baseline. Repeat its limits, with "
                "enough time."
            )
        was, now = (budget.eps or f"above {self.limit}" for budget in (old, new))
        return f"{self.subject} was ε {was}, and is now {now}."


def _can_be_paired(old: Result, place: int, result: Result, new: ModelResult) -> bool:
    then = old.models[place]
    knows_its_images = bool(then.learned) or then.classes_sha256 == new.classes_sha256
    are_same_images = (old.images_sha256, old.images) == (result.images_sha256, result.images)
    return knows_its_images and are_same_images


def is_same_release(one: ModelResult, other: ModelResult) -> bool:
    return one.model_dump(include=_PIPELINE_FIELDS) == other.model_dump(include=_PIPELINE_FIELDS)


def _hits(
    result: Result, model: ModelResult, takes_highest: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    hits, counted = result.hits(model)
    if (
        takes_highest
        and result.support
        and result.support.newest_hits
        and model is result.models[-1]
    ):
        hits = unpack(result.support.newest_hits, result.images)
    if model.needed_no_attack is None and result.threat.goal.counts_clean_hits:
        return hits | ~counted, counted | True  # such a file left out what needed no attack
    return hits, counted


def rise_claims(result: Result, old: Result, gate: Gate) -> list[Claim]:
    """For `evaluate`. A release that was added since is compared with the baseline's newest."""
    count = len(result.models)
    numbers, claims = range(-1 if gate.judge == "last" else -count, 0), list[Claim]()
    for number in numbers:
        earlier, place = _earlier(result, number, old, min(count + number, len(old.models) - 1))
        name = result.name_of(result.models[number])
        claims.append(
            Rise(
                *("baseline", gate.tolerance, result.threat, number, name),
                needs_newest=gate.judge == "last",
                earlier=earlier,
                earlier_release=place,
                comparisons=len(numbers),
            )
        )
    return claims


def _earlier(
    result: Result, number: int, old: Result, place: int
) -> tuple[Callable[[], Result | None], int]:
    """The baseline's figure. If that is for another question, its release's in `result`."""
    then, new = old.models[place], result.models[number]
    is_same = (old.perturbation_sha256, then.reading) == (result.perturbation_sha256, new.reading)
    if is_same and _can_be_paired(old, place, result, new):
        return lambda: old, place
    for own, model in enumerate(result.models):
        # Read another way, the release that ships would be compared with itself.
        is_read_anew = model is result.models[-1] and model.reading != then.reading
        if (model.as_fed, model.defense) == (then.as_fed, then.defense) and not is_read_anew:
            return lambda: result, own
    return lambda: None, place


def require_sound(models: Sequence[ModelResult], gate: Gate) -> None:
    """Of the baseline's releases. Beside one that was fed wrongly, any release looks no worse."""
    for model in models:
        better = None if gate.trust_preprocessing else model.better_preprocessing
        if better or is_guessing(model):
            flags = f", and more accurate with {better.flags}" if better else ""
            raise InputError(
                f"In the baseline {gate.baseline}, {model.path} is right on only "
                f"{model.clean_accuracy or 0:.1%} of the images{flags}. Check its labels and "
                "preprocessing, and store a new baseline."
            )


def require_comparable(old: Result, path: Path, threat: Threat, classes: Sequence[str]) -> None:
    """`classes` are the hashes of each release's classes."""
    earlier = [model.classes_sha256 for model in old.models]
    pairs = zip(earlier, classes, strict=False)
    differing = [task for task, (before, now) in enumerate(pairs, 1) if before != now]
    goal, constraint = threat.goal, threat.constraint
    if old.threat.goal.kind != goal.kind or not NameIndex([old.target]).candidates(goal.name):
        problem = f"is for the target {old.target!r}, not {goal.name!r}"
    elif old.eps != constraint.eps:
        problem = f"is for ε {old.eps}, not {constraint.eps}"
    elif old.threat.constraint != constraint:
        problem = f"is for {old.threat.constraint.means}, not {constraint.means}"
    elif old.threat.channel.upload != threat.channel.upload:
        problem = f"is for --upload {old.threat.channel.upload}, not {threat.channel.upload}"
    elif len(classes) < len(earlier):
        problem = f"has {len(earlier)} models, so {len(classes)} can't be paired with them"
    elif differing:
        problem = f"has other classes in task {differing[0]}, so the tasks can't be paired"
    else:
        return
    raise InputError(f"The baseline {path} {problem}. Repeat its settings, or store a new one.")


@dataclass
class StoredAudit:
    path: Path
    results: dict[object, Result] = field(default_factory=dict)
    searches: list[dict[str, Any]] = field(default_factory=list)
    had_limits: bool = False  # on an attack's rate
    recalls: list[Recalls] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        text = read_text(path, "an earlier audit", MAX_FILE_BYTES)
        with reading(path, "an earlier audit", "Give the --json of an audit with one defense."):
            content, stored = json.loads(text), cls(path)
            check_format(path, content["format"], FORMAT)
            for result in [*content["results"], *content["direct"]]:
                stored.add(Result.model_validate(result))
            stored.searches = [each for each in content.get("searches", []) if each["is_whole"]]
            stored.recalls = [*map(Recalls.model_validate, content.get("recalls", []))]
            stored.settings = dict(content.get("settings", {}))
            stored._settle_preset()
            gate = stored.settings.get("gate")
            stored.had_limits = bool(Gate(**gate).rate_limits if gate else content["status"])
        if not stored.results:
            raise InputError(f"The baseline {path} holds no attack's figure. Store a new one.")
        return stored

    def _settle_preset(self) -> None:
        """In an older file, only each perturbation has the one that the device chose."""
        attack = self.settings.get("attack", {})
        presets = [attack.pop("preset", None)]
        presets += [own.attack.get("settings", {}).get("preset") for own in self.results.values()]
        if any(presets):
            attack["preset"] = next(filter(None, presets))

    def add(self, result: Result) -> None:
        self.results[question_of(result.threat)] = result

    def result_for(self, threat: Threat) -> Result | None:
        return self.results.get(question_of(threat))

    @property
    def newest(self) -> ModelResult:
        return next(iter(self.results.values())).models[-1]

    def require_overlap(self, threats: Sequence[Threat]) -> None:
        if not any(map(self.result_for, threats)):
            asked = {f"{r.target} {r.threat.constraint.title}": 0 for r in self.results.values()}
            raise InputError(
                f"The baseline {self.path} asked about {listing(list(asked), 3)}, and "
                "this audit asks none of that. Repeat its settings, or store a new one."
            )


def question_of(threat: Threat) -> object:
    """The whole threat, but for the defense, which is part of the release that is compared."""
    goal = threat.goal.respelled(lambda names: sorted(map(name_key, names)))
    return threat.with_(goal=goal, channel=threat.channel.behind(None))
