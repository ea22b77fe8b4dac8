"""An audit's tables, for every kind of report."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from saecli.data.names import short_name
from saecli.evaluation.gate import worst
from saecli.evaluation.result import Result
from saecli.report import audit_wording, wording
from saecli.report.wording import percent
from saecli.threats.threat import Threat
from saecli.workflows.audit.outcome import Audit, Question
from saecli.workflows.retrain.outcome import Hardened


class Grid(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    legend: str = ""


def questions(audit: Audit) -> Grid:
    rows = [
        (
            _threat_in_words(question),
            f"{question.worst.name_of(question.release)}, {wording.classes(question.threat)}",
            _rate(question.release.asr, question.lower_bound),
            _limit(question),
            question.status or "no gate",
        )
        for question in audit.questions
    ]
    return Grid(("Threat", "Worst case", "Rate", "Limit", "Verdict"), rows)


def _threat_in_words(question: Question) -> str:
    threat, result = question.threat, question.worst
    has = "the newest release" if threat.is_direct else result.name_of(result.models[0])
    has += " and images like yours" * threat.knowledge.is_informed
    parts = threat.goal.wish.capitalize(), threat.constraint.title, threat.channel.title
    return f"{' '.join(filter(None, parts))}, having {has}"


def _limit(question: Question) -> str:
    gate = question.gate
    limits = [(gate.max_asr, ""), (gate.max_sasr, " mean")]
    return ", ".join(f"{100 * rate:g}%{of}" for rate, of in limits if rate is not None) or "–"


def _rate(rate: float | None, is_lower_bound: bool) -> str:
    return "≥" * (is_lower_bound and rate not in (None, 1)) + percent(rate)


def goals(audit: Audit) -> Grid:
    def case(threat: Threat) -> object:
        return threat.goal, threat.constraint

    inherited, direct = (
        {case(r.threat): r for r in results} for results in (audit.results, audit.direct)
    )
    rows = [_goal_row(inherited.get(key), direct.get(key)) for key in inherited | direct]
    columns = (
        "Goal",
        "ε",
        "Verdict",
        "Worst later",
        "Last",
        "SASR",
        "Noise",
        "Direct",
        "Else mostly",
    )
    legend = (
        "“Worst later” and “Last” are the highest rates that an attack made on the earliest "
        "release reached on any later one, and on the newest. SASR is the mean over the releases, "
        "for the attack that lasts best, and “Noise” the same for random noise. “Direct” is for an "
        "attacker who has the newest release. ≥ marks a figure that more attacks may raise."
    )
    return Grid(columns, rows, legend)


def _goal_row(inherited: Result | None, direct: Result | None) -> tuple[str, ...]:
    either = inherited or direct
    assert either
    verdicts = [
        result.verdict.status for result in (inherited, direct) if result and result.verdict
    ]
    carried = ["–"] * 4
    if inherited and inherited.support:
        highest = inherited.support.highest_asr
        rates = max(highest[1:], default=None), highest[-1], inherited.sasr
        carried = [
            *(_rate(rate, inherited.lower_bound) for rate in rates),
            percent(inherited.controls.noise),
        ]
    return (
        either.threat.goal.title.format(classes=wording.classes(either.threat)),
        "–" if either.threat.constraint.kind == "patch" else str(either.eps),
        worst(verdicts) if verdicts else "no gate",
        *carried,
        _rate(direct.sasr, direct.lower_bound) if direct else "–",
        short_name(wording.dominant_class(either.models[-1]) or ""),
    )


def confusions(question: Question) -> Grid:
    rows = [
        (
            short_name(confusion.true_class),
            f"{confusion.images:,} of {confusion.out_of:,}",
            short_name(confusion.answer),
        )
        for confusion in question.release.confusions
    ]
    release = question.worst.name_of(question.release)
    return Grid(("True class", "Images", f"{release} answers"), rows)


def untested(audit: Audit) -> Grid:
    return Grid(("Not tested", "Tested by"), audit_wording.untested(audit))


def defense_figures(audit: Audit) -> tuple[float, float, float]:
    """Clean accuracy, and the worst inherited and direct rates. NaN where none was measured."""
    results = (*audit.results, *audit.direct)
    accuracy = (
        (max(results, key=lambda result: result.images) if results else audit)
        .models[-1]
        .clean_accuracy
    )
    inherited, direct = (
        max(
            (q.release.asr for q in audit.questions if q.threat.is_direct == is_direct),
            default=math.nan,
        )
        for is_direct in (False, True)
    )
    return math.nan if accuracy is None else accuracy, inherited, direct


def defenses(audits: Mapping[str, Audit]) -> Grid:
    rows = [
        (
            name,
            *(percent(None if math.isnan(rate) else rate) for rate in defense_figures(audit)),
            audit_wording.title(audit) if audit.status else "no gate",
        )
        for name, audit in audits.items()
    ]
    legend = (
        "Each attack adapts to the defense. Clean accuracy is the last release's. The rates are "
        "those of the worst goal. The inherited attacker has only the first release, and the "
        "direct one has the last."
    )
    return Grid(("Defense", "Clean accuracy", "Inherited", "Direct", "Verdict"), rows, legend)


def before_and_after(hardened: Hardened) -> Grid:
    def asked(question: Question) -> object:
        return question.threat.limit_name, question.threat.constraint

    earlier = {asked(question): question for question in hardened.before.questions}
    rows = [("Clean accuracy", *map(percent, hardened.accuracy.overall), "–", "")]
    for question in (question for question in hardened.after.questions if question.status):
        rates = (
            _rate(side.release.asr, side.lower_bound) if side else "–"
            for side in (earlier.get(asked(question)), question)
        )
        rows.append((_threat_in_words(question), *rates, _limit(question), question.status or ""))
    legend = (
        "Each rate is that of the worst goal, from an audit with attacks of its own, on images "
        "that neither trained the model nor chose when to stop."
    )
    return Grid(("", "Before", "After", "Limit", "Verdict"), rows, legend)
