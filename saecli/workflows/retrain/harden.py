"""Fine-tuning the newest release until it meets an audit's limits. The audit decides."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from cil_export.common.devices import choose_device, default_preset
from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, ignore
from cil_export.common.files import write_atomically
from cil_export.common.images import THUMBNAIL_SIDE
from cil_export.common.settings import DeviceChoice
from saecli.attacks.attacker import attacked_size
from saecli.attacks.settings import AttackSettings
from saecli.data.dataset import ImageSet
from saecli.evaluation.lineup import Lineup
from saecli.evaluation.result import Check
from saecli.evaluation.settings import EvaluationSettings, Gate
from saecli.models.classifier import OnnxClassifier
from saecli.models.sequence import SEQUENCE_FILE, write_sequence
from saecli.models.spec import ModelSpec
from saecli.models.weights import trainable_weights
from saecli.workflows.audit import scope
from saecli.workflows.audit.audit import audit
from saecli.workflows.audit.clock import Clock
from saecli.workflows.audit.outcome import Audit
from saecli.workflows.audit.settings import AuditSettings
from saecli.workflows.retrain.accuracy import compare_accuracy
from saecli.workflows.retrain.data import split_data
from saecli.workflows.retrain.examiner import Examiner
from saecli.workflows.retrain.outcome import Hardened
from saecli.workflows.retrain.settings import HardenSettings, effort_for
from saecli.workflows.retrain.training import Training

SMALLEST_GAIN = 0.01  # that a round must bring
PATIENCE = 2  # rounds without it. A rate near 100% may not fall at first


def work_folder(out: Path) -> Path:
    """It lets a repeated call resume."""
    return out.with_name(f"{out.stem}-work")


def harden(
    models: Sequence[ModelSpec],
    train: ImageSet,
    test: ImageSet,
    pood: ImageSet | None,
    attack: AttackSettings,
    out: Path,
    settings: HardenSettings,
    auditing: AuditSettings,
    *,
    gate: Gate,
    evaluation: EvaluationSettings,
    informed: ImageSet | None = None,
    device: DeviceChoice = "auto",
    listener: Listener = ignore,
) -> Hardened:
    """`attack`, `auditing`, `gate` and `evaluation` are as `audit` takes them."""
    listener, work, chosen = Clock(None, listener), work_folder(out), choose_device(device)
    size = attacked_size(newest := OnnxClassifier(models[-1]))
    trainable_weights(newest)  # refuses a quantised model at once
    lineup = Lineup(models, test, size, evaluation, False, device, listener)
    if not gate.trust_order and (doubts := scope.doubts_about_order(lineup)):
        raise InputError(doubts[0].detail)
    effort = effort_for(attack.preset or default_preset(chosen), max(size) > THUMBNAIL_SIDE)
    material = split_data(newest, train, test, pood, effort.images)

    # Only the newest release is judged, so those between it and the attacker's play no part.
    place = scope.place_of(auditing.leaked, models) if auditing.leaked else 0
    first, original = (_declared(lineup, number) for number in (place, -1))
    fixed = {"pood": pood, "informed": informed or material.labelled, "evaluation": evaluation}
    examiner = Examiner(
        partial(audit, **fixed, device=device, listener=listener),  # type: ignore[arg-type]
        *(first, attack, auditing, gate, work),
    ).with_({"judge": "last"}, leaked=None, search=False)
    has_limits = examiner.has_limits
    listener(Message(f"Auditing {original.path.name} as it is."))
    examiner, before = _audit_before(examiner, original, test)

    def as_release(path: Path) -> ModelSpec:
        return replace(original, path=path)

    def compared(path: Path, images: ImageSet) -> Lineup:
        whole = evaluation.model_copy(update={"limit": None})
        return Lineup([original, as_release(path)], images, size, whole, False, device, ignore)

    candidate, steps = work / out.name, 0
    if has_limits and before.status == "passed":
        listener(Message("It already meets the limits, so it needs no training."))
        trained = newest.file.with_weights().SerializeToString()
    else:
        threat = max((q.threat for q in before.questions), key=lambda asked: asked.constraint.eps)
        protected = [
            r.threat.goal.classes
            for r in before.direct + before.results
            if r.threat.goal.on_own_images
        ]
        guarded = (protected or [()])[0]
        training = Training(
            newest, material, threat, guarded, 0, effort, attack.seed, chosen, listener
        )

        def check(path: Path) -> tuple[float, float]:
            if not len(material.validation):
                return math.inf, 0
            accuracy = compare_accuracy(compared(path, material.validation)).overall.after
            return examiner.excess(as_release(path), material.validation, before), accuracy

        path, steps = _train(training, settings, work, check)
        trained = path.read_bytes()
    write_atomically(candidate, trained)

    listener(Message("Auditing the hardened model, with fresh attacks."))
    after = examiner.examine(as_release(candidate), test, "after", seed=2)
    accuracy = compare_accuracy(compared(candidate, test))
    checks = accuracy.checks(settings.max_accuracy_drop)
    if not has_limits and after.status != "passed":
        detail = "Nothing shows that it halved the inherited rate."
        checks.append(Check(name="halving", status="failed", detail=detail))
    hardened = Hardened(candidate, work / SEQUENCE_FILE, before, after, accuracy, (*checks,), steps)
    if has_limits and after.status == "failed" and not attack.patch:
        listener(Message("The limits aren't met, so looking for the largest ε at which they are."))
        failed_at = min(q.worst.eps for q in after.questions if q.status == "failed")
        largest = examiner.largest_passing_eps(as_release(candidate), test, failed_at)
        hardened = replace(hardened, largest_eps=largest)
    if hardened.status == "passed" or not out.exists():  # that may be an earlier, good one
        write_atomically(out, trained)
        hardened = replace(hardened, path=out)
    write_sequence(hardened.sequence, [first, as_release(hardened.path)])
    return hardened


def _declared(lineup: Lineup, number: int) -> ModelSpec:
    """With all that was read from beside its file, so that it holds for a copy elsewhere."""
    model = lineup.open(number)
    head = {} if model.head.is_assumed else {"problem_type": model.head.problem_type}
    scale = {} if model.metadata else {"scale": model.preprocessing.scale}
    io = model.io.model_copy(update=head | scale)
    return replace(
        model.spec, labels=model.names(), io=io, labels_from=None, is_sorted_by_name=False
    )


def _audit_before(examiner: Examiner, model: ModelSpec, test: ImageSet) -> tuple[Examiner, Audit]:
    """Without limits, the examiner comes back with half of each inherited rate as its own."""
    asking = examiner
    if not examiner.has_limits:
        asks_targets = examiner.settings.targets or not examiner.attack.protect
        limits = {"max_asr": asks_targets, "max_evasion": examiner.attack.protect}
        asking = examiner.with_({name: 1.0 for name, is_asked in limits.items() if is_asked})
    before = asking.examine(model, test, "before", seed=0)
    if before.blockers:
        raise InputError(before.blockers[0].detail)
    if examiner.has_limits:
        return examiner, before
    halves: dict[str, float] = {}
    for question in (question for question in before.questions if question.status):
        name = question.threat.limit_name.replace("-", "_")
        half = round(question.release.asr / 2, 3)
        halves[name] = max(half, halves.get(name, 0))
    return examiner.with_(halves), before


def _train(
    training: Training,
    settings: HardenSettings,
    work: Path,
    check: Callable[[Path], tuple[float, float]],
) -> tuple[Path, int]:
    """The best round's model, and its steps. `check` gives a model's excess and its accuracy."""
    length = training.effort.round_steps
    total = settings.steps or length * training.effort.rounds
    rounds = min(max(1, round(total / length)), training.effort.rounds)
    best = training.round(0, steps := math.ceil(total / rounds), work), steps
    excess, first_accuracy = check(best[0]) if rounds > 1 else (0, 0)
    idle_rounds = 0
    for number in range(1, rounds):
        if excess <= 0 or idle_rounds == PATIENCE:
            break
        new_excess, accuracy = check(path := training.round(number, steps, work))
        if first_accuracy - accuracy > settings.max_accuracy_drop:
            training.listener(Message(f"Round {number + 1} cost too much accuracy to keep."))
            break
        idle_rounds = 0 if new_excess <= excess - SMALLEST_GAIN else idle_rounds + 1
        if new_excess <= excess:  # of two that fail alike, the later holds at a larger budget
            best, excess = (path, (number + 1) * steps), new_excess
    return best
