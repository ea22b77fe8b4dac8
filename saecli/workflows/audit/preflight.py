"""The checks that need no attack, so that wrong labels cost seconds."""

import numpy as np

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message
from saecli.common.intervals import near_chance
from saecli.evaluation.bench import Bench
from saecli.evaluation.gate import blocker
from saecli.evaluation.result import Check, Result
from saecli.evaluation.sanity import Effect, run_checks
from saecli.evaluation.settings import Gate
from saecli.perturbations.universal import Perturbation


def cheap_checks(
    looks: list[Bench], target: str, eps: int, gate: Gate, listener: Listener
) -> tuple[Result, tuple[Check, ...]]:
    """The models without δ, and whatever would make attacking them a waste."""
    listener(Message("Checking every model's labels, order, preprocessing and accuracy."))
    nothing = Perturbation(np.zeros((3, *looks[0].lineup.size), np.float32), target, eps)
    for bench in looks:  # too few images can look like chance
        clean = bench.measure(nothing)
        found = [(check, text) for check, text in run_checks(clean, gate) if not check.needs_attack]
        blockers = [
            own for check, text in found if gate.is_set and (own := blocker(check, text, gate))
        ]
        if not blockers:
            break
    for text in (*clean.warnings, *(text for _, text in found if not blockers)):
        listener(Message(text, warning=True))
    # Without a gate, only a model that is plainly guessing stops the work.
    is_guessing = any(
        model.clean_accuracy is not None and near_chance(model.clean_accuracy, 0, model.classes)
        for model in clean.models
    )
    for check, text in found if is_guessing and not gate.is_set else ():
        if check.effect == Effect.VOIDS:
            raise InputError(text)
    return clean, tuple(blockers)
