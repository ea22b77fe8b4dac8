"""Retraining in rounds. Held-out training images decide when to stop, and the test images judge."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cil_export.common.devices import choose_device
from cil_export.common.errors import InputError
from cil_export.common.events import Message, about, ignore
from cil_export.common.files import file_digest, write_atomically
from cil_export.common.images import is_photo
from saecli.attacks.attacker import attacked_size
from saecli.attacks.targets import expand_targets
from saecli.common.names import listing, names_with
from saecli.common.outputs import require_writable
from saecli.data.dataset import ImageSet
from saecli.evaluation.bench import Bench
from saecli.evaluation.forgetting import measure_recalls
from saecli.evaluation.matching import Outputs
from saecli.evaluation.releases import Releases
from saecli.evaluation.result import Check
from saecli.judge.claims import Measured
from saecli.judge.gate import WITHOUT_FORGETTING, Gate
from saecli.judge.verdicts import Evidence, judge
from saecli.models.classifier import OnnxClassifier
from saecli.models.growing import with_more_classes
from saecli.models.layer_statistics import with_statistics
from saecli.models.onnx_file import HELD_OUT_FIFTH, SINGLE_LABEL, add_note
from saecli.models.pipeline import defense_of
from saecli.models.sequence import SEQUENCE_FILE, WORK_SUFFIX, self_contained, write_sequence
from saecli.models.spec import ModelSpec
from saecli.models.surrogate import Surrogate
from saecli.models.weights import other_outputs, trainable_weights, trained_share, with_new_weights
from saecli.threats.channel import Channel
from saecli.threats.goals import WrongAnswer
from saecli.threats.threat import Threat
from saecli.workflows.audit.audit import Request
from saecli.workflows.audit.clock import Stop
from saecli.workflows.audit.held_out import remember_fifth
from saecli.workflows.audit.outcome import Audit
from saecli.workflows.audit.preflight import check_setup, order_doubts, preflight
from saecli.workflows.audit.scope import constraints_for, place_of
from saecli.workflows.retrain.accuracy import accuracy_claims, drift_claims, split_classes
from saecli.workflows.retrain.budgets import breaking_eps, largest_passing_eps, open_claims
from saecli.workflows.retrain.new_classes import classes_to_add
from saecli.workflows.retrain.outcome import Retrained
from saecli.workflows.retrain.settings import HardenSettings
from saecli.workflows.trainer.data import TrainingData, training_data, with_some_held_out
from saecli.workflows.trainer.effort import LARGEST_TRAINED_EPS, effort_for
from saecli.workflows.trainer.training import Trainer

TYPICAL_IMAGES = 256
GROWN = "grown.onnx"  # the original with its new outputs
OUT_OF_TIME = "The time ran out before it was trained and audited. Repeat the command to go on."


def work_folder(out: Path) -> Path:
    """It lets a repeated call resume."""
    return out.with_name(f"{out.stem}{WORK_SUFFIX}")


def limits_a_threat(gate: Gate) -> bool:
    return bool(gate.rate_limits or gate.baseline)


class Job:
    def __init__(
        self,
        models: Sequence[ModelSpec],
        train: ImageSet,
        request: Request,
        settings: HardenSettings,
        out: Path,
        add: Sequence[str] | None = None,
    ) -> None:
        """Whatever can't be done is refused here, before a file is written."""
        if not models or out.suffix.lower() != ".onnx":
            raise InputError(f"Give the models, and an --out that ends in .onnx, not {out}.")
        require_writable([out], [spec.path for spec in models])
        if request.images.part == "fifth of the tests":
            raise InputError(
                f"{train.origin} has only test images, and later audits would score those that "
                "were trained on. Add a train folder beside them."
            )
        for doubt in order_doubts(models, request.gate):
            raise InputError(doubt.as_check().detail)
        own = settings.model_dump(include=set(WITHOUT_FORGETTING), exclude_none=True)
        self.limits = request.gate.model_copy(update=own)
        is_alone = len(models) == 1 and add is None and not request.gate.baseline
        request = request.with_(WITHOUT_FORGETTING if is_alone else {}, search=False)
        self.request = replace(request, earlier=(settings.audit_folder,))
        self.listener = self.clock = request.clock
        self.settings = settings
        self.models, self.train, self.out, self.work = models, train, out, work_folder(out)
        self.newest = OnnxClassifier(models[-1])
        trainable_weights(self.newest)  # refuses a quantised model
        self.size, self.share = attacked_size(self.newest), trained_share(self.newest)
        self.added = () if add is None else classes_to_add(self.newest, train, add)
        self.grown = with_more_classes(self.newest, self.added) if self.added else None
        self.attacks = limits_a_threat(request.gate)
        self.constraint = constraints_for(request.attack, request.settings)[0]
        self.device = choose_device(request.device)
        effort = effort_for(request.preset, is_photo(self.size))
        self.data = self._data(effort.images)
        self.effort = effort.on(len(self.data.labelled))
        if self.added:  # so that a refusal names the release, and not our grown copy of it
            Surrogate(self.newest, self.size, 1)
        _, self.is_single_label = check_setup(models, request.images, request.gate, ignore, -1)
        self.rehearsal: ImageSet | None = None
        if self._rounds()[1:]:
            self.data, self.rehearsal = with_some_held_out(self.data)

    def run(self) -> Retrained:
        start = self.models[-1]
        if self.grown:
            start = self._as_release(self.work / GROWN)
            write_atomically(start.path, self.grown.SerializeToString())
        for name in other_outputs(self.newest) if self.added else ():
            self.listener(Message(f"The output {name!r} gains no class.", warning=True))
        before = None if self.added else self._audit_before()
        if before and before.status == "passed":
            self.listener(Message("It already meets the limits, so it needs no training."))
            is_whole = file_digest(start.path) == self.newest.file.sha256
            same = (
                start.path.read_bytes()
                if is_whole
                else with_new_weights(self.newest, {}).SerializeToString()
            )
            return self._examine(self._candidate(same), 0, before)
        try:
            return self._train(start, before)
        except Stop:
            claim = Measured("training", 0, None, None, about="The new model", obstacle=OUT_OF_TIME)
            checks = (judge(claim, Evidence()).model_copy(update={"limit": None}),)
            original, sequence = self.newest.path, self.work / SEQUENCE_FILE
            return Retrained(self.out, original, sequence, self.added, before, None, (), checks)

    def _train(self, start: ModelSpec, before: Audit | None) -> Retrained:
        self.clock.may_stop = True
        self.clock.check()
        training, rounds = self._trainer(OnnxClassifier(start)), self._rounds()
        self._announce(training, rounds, start)
        sample = self.data.labelled.sample(TYPICAL_IMAGES, seed=0)
        typical = sample.read(np.arange(len(sample)), self.size)
        for number, steps in enumerate(rounds):
            self.clock.may_stop = True
            trained = OnnxClassifier(self._as_release(training.round(number, steps, self.work)))
            model = with_statistics(trained, typical)
            if self.request.images.part == "fifth":
                add_note(model, HELD_OUT_FIFTH)
            if self.is_single_label:
                add_note(model, SINGLE_LABEL)
            path = self._candidate(model.SerializeToString())
            if number == len(rounds) - 1 or not self._needs_another_round(path, number):
                break
        retrained = self._examine(path, sum(rounds[: number + 1]), before)
        if retrained.status == "passed":
            return retrained
        if self.clock.is_over:
            raise Stop
        missed = [
            claim for claim in self._open_claims(retrained.claims) if claim.status != "passed"
        ]
        request = self._for(self.request.with_(WITHOUT_FORGETTING), path)
        largest = largest_passing_eps(request, self._sequence(path), missed)
        may_gain = bool(missed) and self.constraint.eps <= LARGEST_TRAINED_EPS
        return replace(retrained, largest_eps=largest, may_gain=may_gain)

    def _needs_another_round(self, path: Path, earlier_rounds: int) -> bool:
        assert self.rehearsal
        self.listener(Message(f"Trying it on {len(self.rehearsal):,} of the training images."))
        # Only the figures matter here. What is in doubt is for the real audit to say.
        trusting = dict.fromkeys(["trust_target", "trust_preprocessing"], True)
        gate = WITHOUT_FORGETTING | trusting | {"min_clean_accuracy": None}
        request = self._for(self.request.with_(gate, fail_fast=True), path)
        request = replace(request, images=self.rehearsal)
        claims = self._open_claims(request.audit(self._sequence(path)).claims)
        if self.clock.is_over:
            raise Stop
        eps = self.constraint.eps
        # At a budget that training usually holds, a poor first round may be a slow start.
        if claims and (earlier_rounds or eps > LARGEST_TRAINED_EPS):
            breaking = breaking_eps(request, self._sequence(path), claims)
            if breaking is not None and 2 * breaking <= eps:
                text = f"It still breaks at ε {breaking}, so ε {eps} is out of reach."
                self.listener(Message(text))
                return False
        return bool(claims)

    def close(self, retrained: Retrained) -> Retrained:
        """Once `out` is written. An update is never repeated, so its large files can go."""
        self._write_sequence(self.out)
        if self.request.images.part == "fifth":
            remember_fifth(self.settings.audit_folder)
        ours = *self.work.glob("round-[0-9].*"), self.work / GROWN, self.work / self.out.name
        for path in ours if self.added else ():
            path.unlink(missing_ok=True)
        return replace(retrained, path=self.out)

    def _data(self, most: int) -> TrainingData:
        outputs = Outputs.of(self.newest)
        if self.added:
            classes, names = (*outputs.classes, *self.added), self._as_release(self.out).labels
            outputs = replace(
                outputs, names=names or (), classes=classes, learned=np.arange(len(classes))
            )
        self.listener(Message(f"Reading the training images of {self.train.origin}."))
        test, public = self.request.images, self.request.attack_images.public
        data = training_data(outputs, self.size, self.train, test, public, most)
        untested = outputs.without_images(test)
        if set(untested) & set(self.added) or (untested and not self.limits.trust_target):
            raise InputError(
                f"{test.origin} has no test images of {listing(untested)}, so nothing could show "
                "what training does to them. Add some."
            )
        return data

    def _trainer(self, model: OnnxClassifier) -> Trainer:
        request, attack = self.request, self.request.attack
        channel = Channel(
            upload=request.evaluation.upload or attack.upload,
            defense=defense_of(model, request.evaluation.defense or attack.defense),
        )
        protected = tuple(expand_targets(attack.examples, model.classes()))
        # Training moves every image away from any wrong answer, whatever the audit's goals are.
        threat = Threat(goal=WrongAnswer(), constraint=self.constraint, channel=channel)
        given = protected, len(self.added), self.effort, attack.seed, self.device, self.listener
        return Trainer(model, self.data, threat if self.attacks else None, *given)

    def _rounds(self) -> list[int]:
        """Each one's steps. Only a threat's limit can call for more than one."""
        first = self.effort.update_steps if self.added else self.effort.round_steps
        usual = [
            first,
            *map(self.effort.steps_in, range(1, self.effort.rounds if self.attacks else 1)),
        ]
        if self.settings.steps is None:
            return usual
        count = min(max(1, round(self.settings.steps / first)), len(usual))
        return [math.ceil(self.settings.steps / count)] * count

    def _announce(self, training: Trainer, rounds: list[int], start: ModelSpec) -> None:
        name, seconds = self.newest.path.name, training.estimate_seconds(rounds[0])
        aim = f"Teaching {name} {listing(self.added)}" if self.added else f"Hardening {name}"
        text = f"{aim}, with {self.share:.0%} of its weights trained."
        if not self.attacks:
            self.listener(Message(f"{text} With no limit on an attack, it is a plain update."))
            return
        seconds += self.request.estimate(self._sequence(start.path))
        text += f" On {self.device}, a round of training and its audit take {about(seconds)}."
        if rounds[1:]:
            text += f" If that isn't enough, up to {len(rounds) - 1} more follow."
        self.listener(Message(text))
        if self.constraint.has_budget and self.constraint.eps > LARGEST_TRAINED_EPS:
            text = f"Training seldom holds more than ε {LARGEST_TRAINED_EPS}. Consider less."
            self.listener(Message(text, warning=True))

    def _audit_before(self) -> Audit:
        """One certain failure of the newest release is enough to start training."""
        self.listener(Message(f"Auditing {self.newest.path.name} as it is."))
        gate = {"judge": "last"} if self.request.gate.max_sasr is None else {}
        before = self.request.with_(gate, fail_fast=True, needs_pass=True).audit(self.models)
        for doubt in before.blockers:  # what training should aim at depends on the kind of head
            if doubt.name == "head" or not before.worst_cases:
                raise InputError(doubt.detail)
        return before

    def _candidate(self, model: bytes) -> Path:
        path = self.work / self.out.name
        write_atomically(path, model)
        self._write_sequence(path)
        return path

    def _examine(self, path: Path, steps: int, before: Audit | None) -> Retrained:
        """The only look at the test images."""
        request, new = self.request, self._as_release(path)
        whole = request.evaluation.model_copy(update={"limit": None})
        models = [*self.models[0 if self.added else -1 :], new]
        compared = Releases(models, request.images, self.size, whole, True, request.device, ignore)
        anything = Threat(goal=WrongAnswer(), constraint=self.constraint)
        with Bench(compared) as bench:
            gallery = bench.gallery(anything.goal)
            recalls = measure_recalls(bench, gallery, range(len(models)))
            claims = accuracy_claims(recalls, self.limits, split_classes(bench, gallery))
            claims += drift_claims(compared)
            # The order is known, and the older releases are for the audit to check.
            gate = request.gate.model_copy(update={"trust_order": True, "judge": "last"})
            clean, blockers = preflight([bench], [anything], claims, gate, ignore)
        checks = tuple(judge(claim, Evidence([clean], None), blockers) for claim in claims)
        after = None
        if request.gate.judges:
            self.listener(Message(f"Auditing the new model, after {steps:,} steps."))
            after = self._for(request, path).audit(self._sequence(path), self.attacks)
        return Retrained(
            *(path, self.newest.path, self.work / SEQUENCE_FILE, self.added, before, after),
            *(recalls, checks, steps, self.share),
            doubts=tuple(finding.as_check() for finding in blockers),
        )

    def _open_claims(self, claims: Sequence[Check]) -> list[Check]:
        return open_claims(claims, {spec.path.name for spec in self.models} - {self.out.name})

    def _for(self, request: Request, path: Path) -> Request:
        """If the release that leaked is the one that is replaced, its replacement leaks."""
        leaked = request.settings.leaked
        if leaked is None:
            return request
        number = place_of(leaked, self.models)
        is_replaced = number == len(self.models) - 1 and not self.added
        return request.with_(leaked=path if is_replaced else self.models[number].path)

    def _sequence(self, path: Path) -> list[ModelSpec]:
        return [*(self.models if self.added else self.models[:-1]), self._as_release(path)]

    def _write_sequence(self, path: Path) -> None:
        *older, new = self._sequence(path)
        write_sequence(self.work / SEQUENCE_FILE, [*map(self_contained, older), new])

    def _as_release(self, path: Path) -> ModelSpec:
        spec = replace(self_contained(self.models[-1]), path=path)
        if not self.added:
            return spec
        names = names_with(self.newest.names(), len(self.newest.classes()), self.added)
        return replace(spec, labels=names, learned=None)
