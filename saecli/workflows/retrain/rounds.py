"""Retraining in rounds, each followed by the audit that decides whether to go on."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cil_export.common.devices import choose_device, default_preset
from cil_export.common.errors import InputError
from cil_export.common.events import Message, about, ignore
from cil_export.common.files import file_digest, write_atomically
from cil_export.common.images import is_photo
from saecli.attacks.attacker import attacked_size
from saecli.attacks.settings import AttackSettings
from saecli.attacks.targets import expand_targets
from saecli.common.names import listing
from saecli.common.outputs import require_writable
from saecli.data.dataset import ImageSet
from saecli.evaluation.bench import Bench
from saecli.evaluation.matching import Outputs
from saecli.evaluation.releases import Releases
from saecli.evaluation.result import Check
from saecli.judge.claims import ACCURACY, Measured
from saecli.judge.gate import Gate
from saecli.judge.verdicts import Evidence, judge
from saecli.models.classifier import OnnxClassifier
from saecli.models.growing import with_more_classes
from saecli.models.pipeline import defense_of
from saecli.models.sequence import SEQUENCE_FILE, WORK_SUFFIX, self_contained, write_sequence
from saecli.models.spec import ModelSpec
from saecli.models.weights import other_outputs, trainable_weights, trained_share, with_new_weights
from saecli.threats.channel import Channel
from saecli.threats.goals import Target, WrongAnswer
from saecli.threats.threat import Threat
from saecli.workflows.audit.audit import Request
from saecli.workflows.audit.clock import Stop
from saecli.workflows.audit.outcome import Audit
from saecli.workflows.audit.preflight import order_doubts
from saecli.workflows.audit.scope import constraints_for, place_of
from saecli.workflows.retrain.accuracy import compare_accuracy, drift_claims
from saecli.workflows.retrain.new_classes import classes_to_add
from saecli.workflows.retrain.outcome import Retrained
from saecli.workflows.retrain.settings import HardenSettings
from saecli.workflows.trainer.data import TrainingData, training_data
from saecli.workflows.trainer.effort import LARGEST_TRAINED_EPS, effort_for
from saecli.workflows.trainer.training import Trainer

HARDENING_DROP = 0.03  # of accuracy, by default. An update may lose half
NEAR_LIMIT = 0.05  # a claim that is unproved this close to its limit gains from more training
MOST_BUDGETS_TRIED = 3
OUT_OF_TIME = "The time ran out before it was trained and audited. Repeat the command to go on."


def work_folder(out: Path) -> Path:
    """It lets a repeated call resume."""
    return out.with_name(f"{out.stem}{WORK_SUFFIX}")


def limits_a_threat(gate: Gate) -> bool:
    return bool(gate.limits.keys() - {ACCURACY} or gate.baseline)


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
        for doubt in order_doubts(models, request.gate):
            raise InputError(doubt.as_check().detail)
        self.request = replace(request.with_(search=False), earlier=(settings.audit_folder,))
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
        preset = request.attack.preset or default_preset(self.device)
        self.effort = effort_for(preset, is_photo(self.size))
        self.data = self._data()
        self._breaking: dict[int, int | None] = {}  # by the steps of the model that was searched

    def run(self) -> Retrained:
        start = self.models[-1]
        if self.grown:
            start = self._as_release(self.work / "grown.onnx")
            write_atomically(start.path, self.grown.SerializeToString())
        for name in other_outputs(self.newest) if self.added else ():
            self.listener(Message(f"The output {name!r} gains no class.", warning=True))
        if self.added:  # with no limit, nothing else would show that its labels are wrong
            alone = self.request.with_(leaked=None, targets=(), ray=None)
            replace(alone, gate=Gate(), attack=AttackSettings()).audit(self.models[-1:], False)
        before = None if self.added else self._audit_before()
        if before and before.status == "passed":
            self.listener(Message("It already meets the limits, so it needs no training."))
            is_whole = file_digest(start.path) == self.newest.file.sha256
            same = (
                start.path.read_bytes()
                if is_whole
                else with_new_weights(self.newest, {}).SerializeToString()
            )
            return self._examine(same, 0, before, self.request)
        try:
            return self._train(start, before)
        except Stop:
            claim = Measured("training", 0, None, None, about="The new model", obstacle=OUT_OF_TIME)
            checks = (judge(claim, Evidence()).model_copy(update={"limit": None}),)
            original, sequence = self.newest.path, self.work / SEQUENCE_FILE
            return Retrained(self.out, original, sequence, self.added, before, None, None, checks)

    def _train(self, start: ModelSpec, before: Audit | None) -> Retrained:
        self.clock.may_stop = True
        self.clock.check()
        training, rounds = self._trainer(OnnxClassifier(start)), self._rounds()
        self._announce(training, rounds, start)
        for number, steps in enumerate(rounds):
            self.clock.may_stop = True
            trained = training.round(number, steps, self.work).read_bytes()
            is_last = number == len(rounds) - 1
            request = (
                self.request if is_last else self.request.with_(fail_fast=True, needs_pass=True)
            )
            retrained = self._examine(trained, sum(rounds[: number + 1]), before, request)
            if retrained.status != "passed" and self.clock.is_over:
                raise Stop
            if not self._open_claims(retrained) or self._is_out_of_reach(retrained, number):
                break
        if retrained.status != "passed" and not is_last and not self._open_claims(retrained):
            retrained = self._examine(trained, retrained.steps, before, self.request)
        return replace(retrained, largest_eps=self._largest_passing_eps(retrained))

    def close(self, retrained: Retrained) -> Retrained:
        """Once `out` is written. An update is never repeated, so its large files can go."""
        self._write_sequence(self.out)
        for pattern in ("*.onnx", "round-*.safetensors") if self.added else ():
            for path in self.work.glob(pattern):
                path.unlink()
        return replace(retrained, path=self.out)

    def _data(self) -> TrainingData:
        outputs = Outputs.of(self.newest)
        if self.added:
            classes, names = (*outputs.classes, *self.added), self._as_release(self.out).labels
            outputs = replace(
                outputs, names=names or (), classes=classes, learned=np.arange(len(classes))
            )
        self.listener(Message(f"Reading the training images of {self.train.origin}."))
        test, public = self.request.images, self.request.attack_images.public
        return training_data(outputs, self.size, self.train, test, public, self.effort.images)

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
        usual = [first] + [self.effort.round_steps] * (
            self.effort.rounds - 1 if self.attacks else 0
        )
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
        seconds += self.request.estimate(self._sequence(start))
        text += f" A round of training and its audit take {about(seconds)}."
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
        if before.blockers and not before.worst_cases:
            raise InputError(before.blockers[0].detail)
        return before

    def _examine(
        self, model: bytes, steps: int, before: Audit | None, request: Request
    ) -> Retrained:
        path = self.work / self.out.name
        write_atomically(path, model)
        self._write_sequence(path)
        whole = request.evaluation.model_copy(update={"limit": None})
        pair = [self.models[-1], self._as_release(path)]
        compared = Releases(pair, request.images, self.size, whole, False, request.device, ignore)
        with Bench(compared) as bench:
            accuracy, drop = compare_accuracy(bench), self.settings.max_accuracy_drop
            anything = Threat(goal=WrongAnswer(), constraint=self.constraint)
            clean = Evidence([bench.measure_clean(anything)], None)
        if drop is None:
            drop = accuracy.overall.before / 2 if self.added else HARDENING_DROP
        claims = *accuracy.claims(drop), *drift_claims(compared)
        checks = tuple(judge(claim, clean) for claim in claims)
        after = None
        if request.gate.judges:
            self.listener(Message(f"Auditing the new model, after {steps:,} steps."))
            after = self._for(request, path).audit(self._sequence(pair[1]), self.attacks)
        original, sequence = self.newest.path, self.work / SEQUENCE_FILE
        return Retrained(
            path, original, sequence, self.added, before, after, accuracy, checks, steps, self.share
        )

    def _open_claims(self, retrained: Retrained) -> list[Check]:
        """Those on an attack's rate that the new model doesn't meet, and that training bears on."""
        older = {spec.path.name for spec in self.models} - {retrained.path.name}
        return [
            claim
            for claim in retrained.claims
            if claim.threat and claim.release not in older and claim.figure is not None
            if claim.status == "failed" or (claim.status != "passed" and _is_near(claim))
        ]

    def _is_out_of_reach(self, retrained: Retrained, earlier_rounds: int) -> bool:
        """At a budget that training usually holds, a poor first round may be a slow start."""
        eps = self.constraint.eps
        if not earlier_rounds and eps <= LARGEST_TRAINED_EPS:
            return False
        breaking = self._breaking_eps(retrained)
        if breaking is None or 2 * breaking > eps:
            return False
        self.listener(Message(f"It still breaks at ε {breaking}, so ε {eps} is out of reach."))
        return True

    def _breaking_eps(self, retrained: Retrained) -> int | None:
        if retrained.steps not in self._breaking:
            self._breaking[retrained.steps] = self._search(retrained)
        return self._breaking[retrained.steps]

    def _search(self, retrained: Retrained) -> int | None:
        """For the breaking budget of the goal that failed worst."""
        failed = [
            c for c in self._open_claims(retrained) if c.status == "failed" and not c.is_change
        ]
        if not (failed and failed[0].threat and self.constraint.has_budget):
            return None
        goal, request = failed[0].threat.goal, self._for(self.request, retrained.path)
        request = request.with_({"baseline": None}, search=True, quick_search=True)
        if isinstance(goal, Target) and len(request.gate.limits.keys() - {ACCURACY}) == 1:
            request = request.with_(targets=goal.classes)
        searches = request.audit(self._sequence(self._as_release(retrained.path))).searches
        return min((s.eps for s in searches if s.eps and s.limit is not None), default=None)

    def _largest_passing_eps(self, retrained: Retrained) -> int | None:
        """The search says where to look, and a whole audit confirms it."""
        eps = self._breaking_eps(retrained)
        if eps is None:
            return None
        self.listener(
            Message("The limits aren't met. Looking for the largest ε at which they are.")
        )
        sequence = self._sequence(self._as_release(retrained.path))
        request = self._for(self.request, retrained.path).with_(
            {"baseline": None}, fail_fast=True, needs_pass=True
        )
        for attempt in range(1, MOST_BUDGETS_TRIED + 1):
            eps -= max(1, eps * attempt // 8)
            if eps < 1 or self.clock.is_over:
                break
            if request.with_(budgets=(eps,)).audit(sequence).status == "passed":
                return eps
        return None

    def _for(self, request: Request, path: Path) -> Request:
        """If the release that leaked is the one that is replaced, its replacement leaks."""
        leaked = request.settings.leaked
        if leaked is None:
            return request
        number = place_of(leaked, self.models)
        is_replaced = number == len(self.models) - 1 and not self.added
        return request.with_(leaked=path if is_replaced else self.models[number].path)

    def _sequence(self, new: ModelSpec) -> list[ModelSpec]:
        return [*(self.models if self.added else self.models[:-1]), new]

    def _write_sequence(self, path: Path) -> None:
        specs = self._sequence(self._as_release(path))
        write_sequence(self.work / SEQUENCE_FILE, [*map(self_contained, specs[:-1]), specs[-1]])

    def _as_release(self, path: Path) -> ModelSpec:
        spec = replace(self_contained(self.models[-1]), path=path)
        if not self.added:
            return spec
        later = [
            name
            for name in self.newest.names()[len(self.newest.classes()) :]
            if name not in self.added
        ]
        return replace(spec, labels=(*self.newest.classes(), *self.added, *later), learned=None)


def _is_near(claim: Check) -> bool:
    if claim.interval is None or claim.limit is None:
        return False
    low, high = claim.interval
    return low < claim.limit + NEAR_LIMIT if claim.is_floor else high > claim.limit - NEAR_LIMIT
