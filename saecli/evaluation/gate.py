"""The verdict. A gate passes only when the whole interval is on the right side of its limit."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from saecli.common.intervals import Interval
from saecli.evaluation import doubts
from saecli.evaluation.baseline import differences, rises
from saecli.evaluation.result import Check, Result, Status, Verdict
from saecli.evaluation.settings import Gate

_SEVERITY: list[Status] = ["passed", "inconclusive", "failed"]


class _Figure(NamedTuple):
    what: str
    value: float
    interval: Interval


class _Obstacle(NamedTuple):
    """A doubt, if there is one, that keeps any limit from passing."""

    name: str
    doubt: str | None
    override: str = ""  # the flag that accepts it
    accepted: bool = False


def severity(status: Status) -> int:
    return _SEVERITY.index(status)


def worst(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=severity, default="passed")


def judge(result: Result, gate: Gate, baseline: Result | None = None) -> Verdict:
    blockers, notes = [], []
    for name, doubt, override, accepted in _obstacles(result, gate):
        if doubt and accepted:
            notes.append(f"{doubt} {override} accepts this.")
        elif doubt:
            detail = f"{doubt} If it is as it should be, give {override}." if override else doubt
            blockers.append(Check(name=name, status="inconclusive", detail=detail))

    # With a wrong setup, a failure is as doubtful as a pass.
    wrong_setup = any(blocker.name == "setup" for blocker in blockers)
    checks = [
        _undecided(check) if wrong_setup or (blockers and check.status == "passed") else check
        for check in _limits(result, gate, baseline)
    ]
    kinds = doubts.forgotten_target, doubts.unadapted_attack, doubts.unconverged_attack
    notes += [note for kind in kinds if (note := kind(result))]
    return Verdict(
        status=worst(check.status for check in checks + blockers),
        checks=tuple(blockers + checks),
        notes=tuple(notes + (differences(result, baseline) if baseline else [])),
    )


def _obstacles(result: Result, gate: Gate) -> Iterator[_Obstacle]:
    yield _Obstacle("setup", doubts.guessing_models(result))
    for doubt in doubts.better_conventions(result):
        yield _Obstacle("setup", doubt, "--trust-preprocessing", gate.trust_preprocessing)
    if unverified := [m for m in result.models if m.clean_accuracy is None]:
        name = doubts.model_name(result, unverified[0])
        doubt = f"Without labelled images of its classes, nothing shows that {name} is fed rightly."
        yield _Obstacle("labels", doubt)
    if not gate.judges_attack:
        return
    if result.models[0].classes > min(model.classes for model in result.models):
        yield _Obstacle("order", doubts.wrong_order(result))  # the wrong model would count as f_1
    yield _Obstacle("target", doubts.unknown_target(result))
    if result.largest_change == 0:
        yield _Obstacle("budget", doubts.unspent_budget(result))
        return
    override = "--allow-weak-attack", gate.allow_weak_attack
    yield _Obstacle("budget", doubts.unspent_budget(result), *override)
    yield _Obstacle("attack strength", doubts.weak_attack(result), *override)


def _undecided(check: Check) -> Check:
    return check.model_copy(update={"status": "inconclusive"})


def _limits(result: Result, gate: Gate, baseline: Result | None) -> Iterator[Check]:
    named = [(doubts.model_name(result, model), model) for model in result.models]
    sasr = [_Figure("SASR", result.sasr, result.sasr_interval)]
    if gate.max_asr is not None:
        later = [_Figure(f"ASR on {name}", m.asr, m.asr_interval) for name, m in named[1:] or named]
        yield _check("max-asr", later, gate.max_asr, ceiling=True)
    if gate.max_sasr is not None:
        yield _check("max-sasr", sasr, gate.max_sasr, ceiling=True)
    if gate.min_sasr is not None:
        yield _check("min-sasr", sasr, gate.min_sasr, ceiling=False)
    accuracies = [
        _Figure(f"Clean accuracy of {name}", model.clean_accuracy, model.clean_interval)
        for name, model in named
        if model.clean_accuracy is not None and model.clean_interval is not None
    ]
    if gate.min_clean_accuracy is not None and accuracies:
        yield _check("min-clean-accuracy", accuracies, gate.min_clean_accuracy, ceiling=False)
    if baseline is not None:
        changes = [
            _Figure(f"The rise in ASR on {name}", *rise)
            for (name, _), rise in zip(named, rises(result, baseline), strict=False)
        ]
        yield _check("baseline", changes, gate.tolerance, ceiling=True)


def _check(name: str, figures: list[_Figure], limit: float, ceiling: bool) -> Check:
    """Judged by the worst of the figures."""
    sign = 1 if ceiling else -1

    def status(figure: _Figure) -> Status:
        beyond = [sign * (end - limit) > 0 for end in figure.interval]
        return "failed" if all(beyond) else "inconclusive" if any(beyond) else "passed"

    figure = max(figures, key=lambda f: (severity(status(f)), sign * f.value))
    low, high = figure.interval
    bound = f"the {'maximum' if ceiling else 'minimum'} of {100 * limit:g}%"
    relation = {
        "passed": f"within {bound}",
        "failed": f"{'above' if ceiling else 'below'} {bound}",
        "inconclusive": f"which straddles {bound}; more images would narrow it",
    }[status(figure)]
    detail = (
        f"{figure.what} is {figure.value:.1%} (95% interval {low:.1%} to {high:.1%}), {relation}."
    )
    return Check(name=name, status=status(figure), detail=detail)
