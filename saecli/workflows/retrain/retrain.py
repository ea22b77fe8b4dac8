"""Hardening a release, or adding classes to it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, ignore
from cil_export.common.files import exclusive, file_digest, write_atomically
from cil_export.common.settings import DeviceChoice
from saecli.attacks.settings import AttackSettings
from saecli.data.dataset import ImageSet
from saecli.evaluation.settings import EvaluationSettings
from saecli.judge.gate import Gate
from saecli.models.spec import ModelSpec
from saecli.threats.threat import Threat
from saecli.workflows.audit.audit import Request
from saecli.workflows.audit.settings import AuditSettings
from saecli.workflows.retrain.outcome import Retrained
from saecli.workflows.retrain.publishing import Publication, complete, sequence_file_of
from saecli.workflows.retrain.rounds import Job, limits_a_threat, work_folder
from saecli.workflows.retrain.settings import HardenSettings


def harden(
    models: Sequence[ModelSpec],
    train: ImageSet,
    test: ImageSet,
    pood: ImageSet | None,
    attack: AttackSettings | Threat,
    out: str | Path,
    settings: HardenSettings | None = None,
    auditing: AuditSettings | None = None,
    *,
    gate: Gate | None = None,
    evaluation: EvaluationSettings | None = None,
    informed: ImageSet | None = None,
    device: DeviceChoice = "auto",
    listener: Listener = ignore,
) -> Retrained:
    """Retrain the newest of `models` until `audit` passes with it in that place.

    `attack`, `auditing`, `gate`, `evaluation` and `informed` are as `audit` takes them.
    """
    given = test, pood, informed, train, attack, auditing, gate, evaluation
    request = Request.of(*given, work_folder(Path(out)) / "audit", device, listener)
    if not limits_a_threat(request.gate):
        raise InputError(
            "Say what to harden against with a limit, such as --eps 8 --max-direct-asr 0.2."
        )
    job = Job(models, train, request, settings or HardenSettings(), Path(out))
    with exclusive(job.work):
        retrained = job.run()
        # What is there may be an earlier, good one.
        if retrained.status == "passed" or (retrained.accuracy and not job.out.exists()):
            model = retrained.path.read_bytes()
            if job.out.exists() and job.out.read_bytes() != model:
                kept = job.work / f"replaced-{file_digest(job.out)[:8]}.onnx"
                write_atomically(kept, job.out.read_bytes())
                listener(Message(f"{out} held another model, now kept as {kept}.", warning=True))
            write_atomically(job.out, model)
            retrained = job.close(retrained)
    return retrained


def update(
    models: Sequence[ModelSpec],
    train: ImageSet,
    test: ImageSet,
    pood: ImageSet | None,
    attack: AttackSettings | Threat,
    out: str | Path,
    settings: HardenSettings | None = None,
    auditing: AuditSettings | None = None,
    *,
    add: Sequence[str] = (),
    labels: str | Path | None = None,
    gate: Gate | None = None,
    evaluation: EvaluationSettings | None = None,
    informed: ImageSet | None = None,
    device: DeviceChoice = "auto",
    listener: Listener = ignore,
) -> Retrained:
    """As `harden`, but the result has more classes, and follows the newest release.

    It learns the classes of `train` that it lacks, or those of `add`. `labels` is the label list
    to extend, if `find_models` wasn't given it. Only a model that passes is written to `out`.
    """
    for spec in models[-1:]:
        complete(sequence_file_of(spec).parent, listener)
    if Path(out).exists():
        raise InputError(f"{out} exists, and an update never replaces a release. Use another name.")
    given = test, pood, informed, train, attack, auditing, gate, evaluation
    request = Request.of(*given, work_folder(Path(out)) / "audit", device, listener)
    settings = settings or HardenSettings()
    job = Job(models, train, request, settings, Path(out), add)
    named = replace(models[-1], label_file=Path(labels)) if labels else models[-1]
    given_files = [*models[:-1], named], job.added, job.out, settings.settings_file
    changed = ", ".join(map(str, Publication(*given_files).files))
    if changed:
        listener(Message(f"If it passes, {out} is written, and with it {changed}."))
    with exclusive(job.work):
        retrained = job.run()
        if retrained.status == "passed" and not job.out.exists():
            # Anew, since the team may have edited its files meanwhile.
            Publication(*given_files).publish(retrained.path.read_bytes())
            retrained = job.close(retrained)
    return retrained
