"""Claims that a release is no worse than the one in a stored result or audit."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from cil_export.common.errors import InputError, reading
from cil_export.common.files import check_format
from saecli.common.inputs import read_text
from saecli.common.intervals import Z, paired_difference, unpaired_difference, z_for
from saecli.data.names import NameIndex, listing, name_key
from saecli.evaluation.result import FORMAT, MAX_FILE_BYTES, ModelResult, Result, Status, unpack
from saecli.judge.claims import Claim, Figure
from saecli.judge.gate import Gate
from saecli.threats.threat import Threat

# An audit's attacks differ from run to run, so it can't show that a rate didn't rise at all. Its
# pass shows that the rise is less than this far beyond the tolerance.
AUDIT_SLACK = 0.1
_PIPELINE_FIELDS = {"sha256", "preprocessing", "geometry", "defense", "threshold", "classes_sha256"}


@dataclass(frozen=True, eq=False)
class Rise(Claim):
    """That a rate has risen by no more than `limit`."""

    earlier: Callable[[], Result | None] = lambda: None
    earlier_release: int = -1
    comparisons: int = 1  # in the whole gate. Together they fail by chance one time in twenty
    slack: float = 0

    is_change = True
    highest_rate = None

    @property
    def quantity(self) -> str:
        return f"The rise in {super().quantity}"

    def figure(self, result: Result, z: float = Z) -> Figure | None:
        old = self.earlier()
        if old is None:
            return None
        number = self.release or -1
        hits, counted = _hits(result, result.models[number])
        old_hits, old_counted = _hits(old, old.models[self.earlier_release], takes_highest=True)
        is_paired = result.images_sha256 == old.images_sha256 and np.array_equal(
            counted, old_counted
        )
        hits, old_hits = hits[counted], old_hits[old_counted]
        is_same = is_same_release(result.models[number], old.models[self.earlier_release])
        if is_paired and is_same and (hits == old_hits).all():
            return Figure(0, (0, 0))  # the very same measurement, so no sampling error
        interval = (paired_difference if is_paired else unpaired_difference)(hits, old_hits, z)
        return Figure(float(hits.mean() - old_hits.mean()), interval)

    def status(self, result: Result) -> Status:
        old, figure = self.earlier(), self.figure(result)
        shared = self.figure(result, z_for(0.05 / self.comparisons))
        if not (old and figure and shared):
            return "inconclusive"
        if shared.interval[0] > self.limit and not old.lower_bound:
            return "failed"
        is_within = figure.value <= self.limit and figure.interval[1] <= self.limit + self.slack
        return "passed" if is_within else "inconclusive"

    def describe(self, result: Result) -> str:
        old, figure = self.earlier(), self.figure(result)
        if not (old and figure):
            return f"{self.subject} is unknown: the baseline lacks that figure. Store a new one."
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


def rise_claims(threat: Threat, old: Result, gate: Gate, names: Sequence[str]) -> list[Claim]:
    """For `evaluate`. A release that was added since is compared with the baseline's newest."""
    numbers = range(-1 if gate.judge == "last" else -len(names), 0)
    return [
        Rise(
            *("baseline", gate.tolerance, threat, number, names[number]),
            needs_newest=gate.judge == "last",
            earlier=lambda: old,
            earlier_release=min(len(names) + number, len(old.models) - 1),
            comparisons=len(numbers),
        )
        for number in numbers
    ]


def require_comparable(
    old: Result, path: Path, threat: Threat, images: str, scope: str, classes: Sequence[str]
) -> None:
    """`images` is the hash of the test images, and `classes` that of each release's classes."""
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
    elif old.image_scope != scope or images not in (old.images_sha256, ""):
        problem = (
            f"was measured on other images ({old.images:,} of {old.dataset}, "
            f"--seed {old.seed}, --images {old.image_scope})"
        )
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
    had_limits: bool = False

    @classmethod
    def read(cls, path: Path) -> Self:
        text = read_text(path, "an earlier audit", MAX_FILE_BYTES)
        with reading(path, "an earlier audit", "Give the --json of an audit with one defense."):
            content, stored = json.loads(text), cls(path)
            check_format(path, content["format"], FORMAT)
            for result in [*content["results"], *content["direct"]]:
                stored.add(Result.model_validate(result))
            stored.searches = [each for each in content.get("searches", []) if each["is_whole"]]
            stored.had_limits = content["status"] is not None
        return stored

    def add(self, result: Result) -> None:
        self.results[_question(result.threat)] = result

    def result_for(self, threat: Threat) -> Result | None:
        return self.results.get(_question(threat))

    @property
    def newest(self) -> ModelResult:
        return next(iter(self.results.values())).models[-1]

    def require_overlap(self, threats: Sequence[Threat]) -> None:
        if not any(map(self.result_for, threats)):
            asked = {f"{r.target} {r.threat.constraint.title}": 0 for r in self.results.values()}
            raise InputError(
                f"The baseline {self.path} asked about {listing(list(asked), 3) or 'nothing'}, and "
                "this audit asks none of that. Repeat its settings, or store a new one."
            )


def _question(threat: Threat) -> object:
    """The whole threat, but for the defense, which is part of the release that is compared."""
    classes = tuple(sorted(map(name_key, threat.goal.classes)))
    goal = threat.goal.model_copy(update={"classes": classes})
    return threat.with_(goal=goal, channel=threat.channel.behind(None))
