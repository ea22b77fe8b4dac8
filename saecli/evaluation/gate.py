"""The verdict. A gate passes only when the whole interval is on the right side of its limit."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from saecli.evaluation import doubts
from saecli.evaluation.baseline import rises
from saecli.evaluation.result import Check, Result, Status, Verdict
from saecli.evaluation.settings import Gate
from saecli.intervals import Interval

_SEVERITY: list[Status] = ["passed", "inconclusive", "failed"]


class _Figure(NamedTuple):
    what: str
    value: float
    interval: Interval


def worst(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=_SEVERITY.index, default="passed")


def judge(result: Result, gate: Gate, baseline: Result | None = None) -> Verdict:
    checks = list(_limits(result, gate, baseline))
    faults = doubts.wrong_setup(result)
    blockers = [Check(name="setup", status="inconclusive", detail=fault) for fault in faults]
    if unverified := [m for m in result.models if m.clean_accuracy is None]:
        detail = (
            f"Without labelled images of its classes, nothing shows that "
            f"{doubts.model_name(result, unverified[0])} is fed correctly."
        )
        blockers.append(Check(name="labels", status="inconclusive", detail=detail))
    if (weak := doubts.weak_attack(result)) and gate.judges_attack and not gate.allow_weak_attack:
        detail = f"{weak} If the model really is that robust, give --allow-weak-attack."
        blockers.append(Check(name="attack strength", status="inconclusive", detail=detail))

    # With a wrong setup, a failure is as doubtful as a pass.
    checks = [_undecided(c) if faults or (blockers and c.status == "passed") else c for c in checks]
    notes = [
        doubts.forgotten_target(result),
        doubts.unadapted_attack(result),
        doubts.unconverged_attack(result),
    ]
    if weak and gate.allow_weak_attack:
        notes.append(f"{weak} --allow-weak-attack accepts this.")
    if baseline is not None:
        notes += [
            f"{doubts.model_name(result, model)} is not in the baseline, so it is not compared: "
            f"ASR {model.asr:.1%}."
            for model in result.models[len(baseline.models) :]
        ]
    return Verdict(
        status=worst(check.status for check in checks + blockers),
        checks=tuple(blockers + checks),
        notes=tuple(filter(None, notes)),
    )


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

    figure = max(figures, key=lambda f: (_SEVERITY.index(status(f)), sign * f.value))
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
