"""The models, images and targets of one hardening, checked before any long work."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, Progress
from cil_export.common.settings import DeviceChoice
from saecli.attacks.attacker import Attacker
from saecli.attacks.settings import AttackSettings
from saecli.attacks.targets import later_labels, learned_classes
from saecli.data.dataset import ImageSet
from saecli.evaluation.bench import Bench
from saecli.evaluation.lineup import Lineup
from saecli.evaluation.predictions import wrapping_defense
from saecli.evaluation.settings import DirectGate, EvaluationSettings
from saecli.models.spec import ModelSpec
from saecli.models.weights import trainable_weights
from saecli.perturbations.provenance import ThreatModel
from saecli.workflows.audit.preflight import cheap_checks
from saecli.workflows.harden.settings import EFFORTS

TRIALS = 4  # targets, of which half stay out of the bank


class Job:
    def __init__(
        self,
        models: Sequence[ModelSpec],
        test: ImageSet,
        pood: ImageSet,
        attack: AttackSettings,
        out: Path,
        limit: int,
        device: DeviceChoice,
        listener: Listener,
    ) -> None:
        self.models, self.pood, self.device = models, pood, device
        self.listener, self.work = listener, out.with_name(f"{out.stem}-work")
        self.candidate, self.first = self.work / out.name, self.attacker(models[0])
        evaluation = EvaluationSettings(limit=limit, seed=attack.seed)
        self.lineup = Lineup(models, test, self.first.size, evaluation, False, device, listener)
        self.newest, self.effort = self.lineup.open(-1), EFFORTS[self.first.preset(attack)]
        self.weights = trainable_weights(self.newest)
        if self.newest.signature.size != self.first.size:
            raise InputError(f"{self.newest.path} and {models[0].path} take different image sizes.")
        self.attack = attack.model_copy(
            update={"defense": wrapping_defense(self.newest, evaluation)}
        )
        last = self.lineup.outputs[-1]
        kept = [name for name in learned_classes(models[0]) if last.output_of(name) in last.learned]
        if not kept:
            raise InputError(f"{self.newest.path} has none of {models[0].path}'s classes.")
        self.tried = [
            kept[n] for n in np.random.RandomState(attack.seed).permutation(len(kept))[:TRIALS]
        ]
        self.withheld = self.tried[: len(self.tried) // 2]
        self.scored = self.lineup.scored_hashes(-1)
        self.first.scored = self.scored
        self.banked: set[str] = set()

    def check(self, trust_order: bool) -> None:
        gate = DirectGate(
            max_asr=1, trust_preprocessing=True, trust_target=True, trust_order=trust_order
        )
        with Bench(self.lineup, 256) as few, Bench(self.lineup) as whole:
            _, blockers = cheap_checks(
                [few, whole], self.tried, self.attack.eps, [gate], self.listener
            )
        if blockers:
            raise InputError(blockers[0].detail)

    def attacker(self, spec: ModelSpec, threat_model: ThreatModel = "inherited") -> Attacker:
        later = later_labels(self.models)
        return Attacker(spec, self.pood, later, None, self.device, self._say, threat_model)

    def _say(self, event: Progress | Message) -> None:
        """The many short attacks have one bar between them."""
        if isinstance(event, Message):
            self.listener(event)
