"""Which models a finding is about."""

from collections.abc import Sequence

from saecli.evaluation.result import ModelResult, Result
from saecli.evaluation.settings import Gate


def relied_on(result: Result, gate: Gate) -> Sequence[ModelResult]:
    """The judged models, and f_1, by which the attack is judged."""
    models = result.models
    return [models[0], models[-1]] if gate.judge == "last" and models[1:] else models


def names_of(result: Result, models: Sequence[ModelResult]) -> str:
    return ", ".join(map(result.name_of, models))
