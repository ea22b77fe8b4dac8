"""A release check: every target attacked, measured and judged, and the worst case on top."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cil_export.common.events import Listener, Message, ignore
from cil_export.common.settings import DeviceChoice
from saecli.attacks.attack import attack_each
from saecli.attacks.attacker import Attacker
from saecli.attacks.settings import AttackSettings
from saecli.attacks.targets import expand_targets, later_labels, learned_classes
from saecli.data.dataset import ImageSet
from saecli.data.names import short_name
from saecli.evaluation.evaluate import evaluate
from saecli.evaluation.gate import severity
from saecli.evaluation.matching import Outputs, missing_classes
from saecli.evaluation.predictions import wrapping_defense
from saecli.evaluation.result import Result, Status
from saecli.evaluation.settings import EvaluationSettings, Gate
from saecli.models.classifier import OnnxClassifier
from saecli.models.spec import ModelSpec
from saecli.workflows.run_folder import RunFolder

FORMAT = 1


@dataclass(frozen=True)
class Audit:
    # One for each target and budget, worst first: by verdict, then by SASR.
    results: tuple[Result, ...]
    classes: int  # that f_1 has learned, attacked or not
    limits_attack: bool  # the gate does, rather than only clean accuracy

    @property
    def status(self) -> Status | None:
        """None without a gate."""
        return self.results[0].verdict.status if self.results[0].verdict else None

    def to_json(self) -> str:
        results = [result.model_dump(mode="json") for result in self.results]
        content = {"format": FORMAT, "status": self.status, "classes": self.classes}
        return json.dumps({**content, "results": results}, indent=1) + "\n"


def audit(
    models: Sequence[ModelSpec],
    images: ImageSet,
    pood: ImageSet,
    attack: AttackSettings,
    evaluation: EvaluationSettings,
    gate: Gate,
    *,
    targets: Sequence[str],
    budgets: Sequence[int],
    out: Path,
    note: str | None = None,
    device: DeviceChoice = "auto",
    listener: Listener = ignore,
) -> Audit:
    """The attack gets f_1 alone, and adapts to its defense. `out` keeps each δ and result."""
    # So that a bad tenth model, or the wrong images, don't waste the first attack.
    missing_classes([Outputs.of(OnnxClassifier(spec)) for spec in models], images)
    defense = wrapping_defense(OnnxClassifier(models[0]), evaluation)
    attack = attack.model_copy(update={"defense": defense})
    attacker = Attacker(models[0], pood, later_labels(models), None, device, listener)
    classes, folder = learned_classes(models[0]), RunFolder(out)
    names = expand_targets(targets, classes)
    worst: dict[tuple[str, int], Result] = {}
    plain = attack.model_copy(
        update={"augment": False, "steps": math.ceil(attacker.steps(attack) / 4)}
    )
    for variant in (
        own.model_copy(update={"eps": eps}) for own in (attack, plain) for eps in budgets
    ):
        for found in attack_each(attacker, variant, names, folder.perturbations):
            result = evaluate(
                models, images, found, evaluation, gate=gate, device=device, listener=listener
            ).model_copy(update={"note": note})
            folder.keep(result)
            case = f"{short_name(result.target)} at ε {result.eps}"
            listener(Message(f"{case}: SASR {result.sasr:.1%}."))
            worst[found.target, found.eps] = max(
                result, worst.get((found.target, found.eps), result), key=_badness
            )
    results = sorted(worst.values(), key=_badness, reverse=True)
    return Audit(tuple(results), len(classes), gate.judges_attack)


def _badness(result: Result) -> tuple[int, float]:
    return severity(result.verdict.status) if result.verdict else 0, result.sasr
