"""An attacker's own hardened copy of f_1. What beats it carries to a hardened release."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from cil_export.common.errors import InputError
from saecli.attacks.attacker import Attacker
from saecli.attacks.settings import AttackSettings
from saecli.models.classifier import OnnxClassifier
from saecli.models.sequence import self_contained
from saecli.models.spec import ModelSpec
from saecli.models.weights import trainable_weights
from saecli.threats.constraints import SharedDelta
from saecli.threats.goals import WrongAnswer
from saecli.threats.threat import Threat
from saecli.workflows.trainer.data import TrainingData
from saecli.workflows.trainer.effort import LARGEST_TRAINED_EPS, Effort
from saecli.workflows.trainer.training import Trainer


def can_be_hardened(model: OnnxClassifier) -> bool:
    try:
        trainable_weights(model)
    except InputError:
        return False
    return True


def hardened_copy(
    attacker: Attacker, settings: AttackSettings, effort: Effort, folder: Path
) -> ModelSpec:
    """It trains on the attacker's images, under the model's own answers. A repeat resumes."""
    model, pool = attacker.classifier, attacker.pool(WrongAnswer(), settings)
    answers = [model.decide(model.outputs(part)) for part in pool.images.in_parts(pool.size)]
    labels = np.concatenate(answers)
    labelled = replace(pool.images, labels=labels, class_names=model.classes())
    data = TrainingData(labelled.select(np.isin(labels, model.learned())), pool.images)
    threat = Threat(goal=WrongAnswer(), constraint=SharedDelta(eps=LARGEST_TRAINED_EPS))
    trainer = Trainer(
        model, data, threat, (), 0, effort, settings.seed, attacker.device, attacker.listener
    )
    path = trainer.round(0, effort.round_steps, folder / trainer.key[:16])
    return replace(self_contained(model.spec), path=path)
