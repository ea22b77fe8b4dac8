"""What an audit found."""

import json
from dataclasses import dataclass
from typing import Any

from saecli.evaluation.gate import limit_status, severity, worst
from saecli.evaluation.result import Check, ModelResult, Result, Status
from saecli.evaluation.settings import Gate

FORMAT = 1


@dataclass(frozen=True)
class Audit:
    results: tuple[Result, ...]  # the strongest δ for each target and budget, worst first
    direct: tuple[Result, ...]  # likewise, against the last model itself
    models: tuple[ModelResult, ...]  # without δ
    classes: int  # that f_1 has learned, attacked or not
    gate: Gate
    direct_gate: Gate
    covered: tuple[str, ...] = ()  # the targets that got every attack
    uncovered: tuple[str, ...] = ()  # those that were asked for, and didn't
    blockers: tuple[Check, ...] = ()  # what keeps the whole audit from passing
    encoder: str = "none"
    peaks: tuple[Result, ...] = ()  # as `results`, but the δ that does most to one judged model

    @property
    def status(self) -> Status | None:
        """None without a gate."""
        if not (self.gate.is_set or self.direct_gate.is_set):
            return None
        verdicts = [result.verdict for result in (*self.results, *self.direct) if result.verdict]
        return worst([*(own.status for own in verdicts), *(own.status for own in self.blockers)])

    def worst_model(self, result: Result) -> ModelResult:
        return max(self.gate.judged(result.models), key=lambda model: model.asr)

    def content(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "status": self.status,
            "classes": self.classes,
            "covered": self.covered,
            "uncovered": self.uncovered,
            "blockers": [check.model_dump() for check in self.blockers],
            "results": [result.model_dump(mode="json") for result in self.results],
            "direct": [result.model_dump(mode="json") for result in self.direct],
        }

    def to_json(self) -> str:
        return json.dumps(self.content(), indent=1) + "\n"


def harm(result: Result, gate: Gate) -> tuple[int, float]:
    """How strong a δ is: first by the gate's limits, and then by its figure."""
    figure = result.models[-1].asr if gate.judge == "last" else result.sasr
    return severity(limit_status(result, gate)), figure


def peak_harm(result: Result, gate: Gate) -> tuple[int, float]:
    return harm(result, gate)[0], max(model.asr for model in gate.judged(result.models))


def worst_first(results: list[Result], gate: Gate) -> tuple[Result, ...]:
    def badness(result: Result) -> tuple[int, float]:
        return severity(result.verdict.status) if result.verdict else 0, harm(result, gate)[1]

    return tuple(sorted(results, key=badness, reverse=True))
