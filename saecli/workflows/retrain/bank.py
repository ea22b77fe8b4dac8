"""δs like an inherited attacker's, for budgets at which climbing ones cost too much accuracy."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cil_export.common.events import Listener, Message, Progress
from cil_export.common.files import derive_seed
from cil_export.common.settings import DeviceChoice
from saecli.attacks.attacker import Attacker
from saecli.attacks.run import AttackRun
from saecli.attacks.settings import AttackSettings
from saecli.attacks.targets import learned_classes
from saecli.data.dataset import ImageSet
from saecli.encoders.specs import NO_CLIP
from saecli.models.spec import ModelSpec
from saecli.perturbations.base import AnyPerturbation
from saecli.threats.constraints import SharedDelta
from saecli.threats.goals import Target
from saecli.threats.threat import Knowledge, Threat

LARGEST_CLIMBING_EPS = 16  # where they cost 3 points of accuracy. At 32 they cost 9
TRAINING_STEPS_EACH = 50
MOST_PERTURBATIONS = 256
STEP_SHARE = 0.05  # of SAE+'s usual steps


def suits_a_bank(threats: Sequence[Threat]) -> bool:
    """A bank does nothing against an attacker who has the hardened model."""
    return any(threat.constraint.eps > LARGEST_CLIMBING_EPS for threat in threats) and all(
        isinstance(threat.constraint, SharedDelta)
        and isinstance(threat.goal, Target)
        and not threat.is_direct
        for threat in threats
    )


def make_bank(
    releases: Sequence[ModelSpec],
    images: ImageSet,
    threat: Threat,
    attack: AttackSettings,
    training_steps: int,
    folder: Path,
    device: DeviceChoice,
    listener: Listener,
) -> list[AnyPerturbation]:
    """Short runs of SAE+ and of its parts, towards any class. The releases take turns."""
    text = (
        f"Above ε {LARGEST_CLIMBING_EPS}, inherited limits are met by training on δs that are made "
        "first. That won't stop an attacker who has the hardened model, or who hardens a copy."
    )
    listener(Message(text, warning=True))
    informed = Knowledge(is_informed=True)
    attackers = [Attacker(spec, images, (), None, device, listener, informed) for spec in releases]
    count = min(MOST_PERTURBATIONS, math.ceil(training_steps / TRAINING_STEPS_EACH))
    shared = attack.model_dump(include={"preset", "micro_batch"}, exclude_unset=True)
    shared |= threat.channel.model_dump() | {"eps": threat.constraint.eps, "clip": NO_CLIP}
    shuffled = np.random.RandomState(attack.seed).permutation
    classes = [shuffled(learned_classes(spec)) for spec in releases]
    bank = []
    for number in range(count):
        turn, place = divmod(number, len(attackers))
        attacker = attackers[place]
        settings = AttackSettings(
            **shared,
            method="sae-plus",
            target=str(classes[place][turn % len(classes[place])]),
            seed=derive_seed(attack.seed, "bank", number) % 2**32,
            augment=turn % 3 > 0,
            colour_weight=turn % 2,
        )
        steps = math.ceil(STEP_SHARE * attacker.steps(settings))
        run = AttackRun(attacker, settings.model_copy(update={"steps": steps}))
        bank.append(run.run(folder, tries_it=False))
        listener(Progress("Making δs to train on", number + 1, count))
    return bank
