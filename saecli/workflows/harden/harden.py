"""Fine-tuning the newest release to ignore perturbations that were made against earlier ones."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, Progress, about, ignore
from cil_export.common.files import digest, write_atomically
from cil_export.common.settings import DeviceChoice
from saecli.attacks.attacker import Attacker
from saecli.attacks.declaration import Recipe
from saecli.attacks.loop import Optimisation
from saecli.attacks.pool import Pool
from saecli.attacks.settings import AttackSettings
from saecli.attacks.targets import later_labels, learned_classes
from saecli.data.dataset import ImageSet, image_hashes, interleave
from saecli.data.names import listing
from saecli.encoders.specs import NO_CLIP
from saecli.evaluation.bench import Bench
from saecli.evaluation.lineup import Lineup
from saecli.evaluation.predictions import wrapping_defense
from saecli.evaluation.settings import DirectGate, EvaluationSettings
from saecli.models.spec import ModelSpec
from saecli.models.weights import trainable_weights, with_new_weights
from saecli.perturbations.provenance import ThreatModel
from saecli.perturbations.universal import Perturbation
from saecli.workflows.audit.campaign import Variant, direct_variant, inherited_variants
from saecli.workflows.audit.clock import Clock
from saecli.workflows.audit.preflight import cheap_checks
from saecli.workflows.harden.learner import Hardening
from saecli.workflows.harden.outcome import Change, Hardened, Trial
from saecli.workflows.harden.settings import EFFORTS

TRIALS = 4  # targets, of which half stay out of the bank
SCORED_IMAGES = 2000
# Raise this whenever a change to the code alters what hardening learns.
_RECIPE = 1


def harden(
    models: Sequence[ModelSpec],
    train: ImageSet,
    test: ImageSet,
    pood: ImageSet,
    attack: AttackSettings,
    out: Path,
    *,
    steps: int | None = None,
    limit: int | None = None,
    trust_order: bool = False,
    device: DeviceChoice = "auto",
    listener: Listener = ignore,
) -> Hardened:
    """The work is kept in a folder beside `out`, so that a repeated call resumes."""
    job = _Job(
        models, test, pood, attack, out, limit or SCORED_IMAGES, device, Clock(None, listener)
    )
    job.effort = job.effort._replace(steps=steps or job.effort.steps)
    job.check(trust_order)
    job.train(train)
    found = job.judge()
    if found.shortcomings and out.exists():  # that may be an earlier, good one
        return found
    write_atomically(out, found.path.read_bytes())
    return replace(found, path=out)


class _Job:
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
        self.candidate, self.first = self.work / out.name, self._attacker(models[0])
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

    def _attacker(self, spec: ModelSpec, threat_model: ThreatModel = "inherited") -> Attacker:
        later = later_labels(self.models)
        return Attacker(spec, self.pood, later, None, self.device, self._say, threat_model)

    def _say(self, event: Progress | Message) -> None:
        """The many short attacks have one bar between them."""
        if isinstance(event, Message):
            self.listener(event)

    def train(self, images: ImageSet) -> None:
        effort, last, size = self.effort, self.lineup.outputs[-1], self.first.size
        images = images.select(last.truth(images) >= 0)
        order = interleave(images.labels, 0)
        rarest = order[np.unique(images.labels[order], return_index=True)[1]]  # one of each class
        images = images.select(np.union1d(order[: effort.images], rarest)).fitted_by(last.geometry)
        images = images.select(
            np.array([own not in self.scored for own in image_hashes(images, size)], bool)
        )
        if not len(images):
            raise InputError(f"{images.origin} has no training images beside its test images.")
        if len(absent := np.setdiff1d(last.learned, last.truth(images))):
            raise InputError(
                f"{images.origin} has no training images of "
                f"{listing([last.classes[output] for output in absent])}, and hardening would "
                "make the model forget them. Add some of every class."
            )
        pool, bank = Pool(images, size, self.first.device), np.zeros((effort.bank, 3, *size), "f")
        public = self.first.pool(self.attack)
        learner = Hardening(
            self.newest, self.weights, pool, public, last.truth(images), bank, self.attack.eps
        )
        recipe = Recipe(effort.batch_size, effort.rate, effort.steps, decays=True)
        loop = Optimisation(learner, pool, self.attack, recipe)
        self._announce(loop, len(images))
        for place, found in enumerate(self._bank()):
            bank[place] = found.delta
            learner.bank[place] = learner.bank.new_tensor(found.delta)
            self.listener(Progress("Making the bank", place + 1, effort.bank))
        inputs = (
            self.newest.file.sha256,
            self.newest.io.model_dump(),
            pool.digest,
            public.digest,
            last.truth(images).tolist(),
        )
        key = digest(
            _RECIPE, inputs, hashlib.sha256(bank.data).hexdigest(), effort, self.attack.recorded()
        )
        loop.run(self.work / "training.safetensors", key, self.listener)
        tuned = {name: own.detach().cpu().numpy() for name, own in learner.tuned().items()}
        write_atomically(self.candidate, with_new_weights(self.newest, tuned).SerializeToString())

    def _announce(self, loop: Optimisation, images: int) -> None:
        effort, plain = (
            self.effort,
            Variant(self.first, self.attack).with_(clip=NO_CLIP, clip_size=None),
        )
        seconds = plain.with_(steps=effort.bank * effort.bank_steps + 2 * TRIALS * 100).seconds
        seconds += TRIALS * sum(variant.seconds for variant in self._fresh_attacks())
        self.listener(
            Message(
                f"Hardening {self.newest.path.name} on {images:,} images, with a bank of "
                f"{effort.bank} perturbations at ε {self.attack.eps}/255: preset "
                f"{self.first.preset(self.attack)} on {self.first.device}, "
                f"{about(seconds + loop.estimate_seconds())}."
            )
        )

    def _bank(self) -> Iterator[Perturbation]:
        """Half is made against f_1, and half against the release before the newest."""
        attackers = [self.first, *map(self._attacker, self.models[1:-1][-1:])]
        attackers = [own for own in attackers if own.size == self.first.size]
        share = math.ceil(self.effort.bank / len(attackers))
        variants = []
        for attacker in attackers:
            attacker.scored = self.scored
            names = [
                own for own in learned_classes(attacker.classifier.spec) if own not in self.withheld
            ]
            order = np.random.RandomState(self.attack.seed).permutation(len(names))
            for number, place in enumerate(islice(cycle(order), share)):
                variant = Variant(attacker, self.attack).with_(
                    steps=self.effort.bank_steps,
                    seed=(self.attack.seed + 1 + number) % 2**32,
                    augment=number % 3 > 0,
                    colour_weight=float(number % 2),
                )
                # A costly encoder would take most of the time, so it makes only some.
                plain = variant.with_(clip=NO_CLIP, clip_size=None)
                variants.append((plain if number % 4 else variant, names[place]))
        for variant, target in variants[: self.effort.bank]:
            found = variant.make(target, self.work / "bank")
            assert isinstance(found, Perturbation)
            self.banked.add(target)
            yield found

    def _fresh_attacks(self) -> list[Variant]:
        """An audit's, so that it can't contradict the table."""
        attack = self.attack.model_copy(update={"steps": self.effort.trial_steps})
        return inherited_variants([self.first], attack)

    def judge(self) -> Hardened:
        """By attacks of another seed, on images that it didn't train on, through onnxruntime."""
        before = self.models[-1]
        after = replace(
            before,
            path=self.candidate,
            labels=self.newest.names(),
            feeding=self.newest.io,
            labels_from=None,
        )
        own = self.lineup
        lineup = Lineup(
            [before, after], own.images, own.size, own.settings, False, self.device, self.listener
        )
        fresh = self._fresh_attacks()
        directs = [
            direct_variant(self._attacker(spec, "direct"), self.attack) for spec in (before, after)
        ]
        trials = []
        for variant in directs:
            variant.attacker.scored = self.scored
        with Bench(lineup) as bench:
            for target in self.tried:
                results = [bench.measure(own.make(target, self.work / "trials")) for own in fresh]
                direct = [
                    bench.measure(
                        variant.with_(eps=self.attack.eps).make(target, self.work / "trials"),
                        [number],
                    ).sasr
                    for number, variant in enumerate(directs)
                ]
                inherited = Change(*(max(own.models[n].asr for own in results) for n in (0, 1)))
                trials.append(
                    Trial(
                        target,
                        target in self.banked,
                        inherited,
                        Change(*map(max, direct, inherited)),
                    )
                )
        accuracy = Change(*(model.clean_accuracy or 0 for model in results[0].models))
        return Hardened(self.candidate, accuracy, trials, len(bench.images), self.attack.clip)
