"""Hardening a release, or adding classes to it."""

from collections.abc import Sequence
from pathlib import Path

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, ignore
from cil_export.common.files import exclusive
from cil_export.common.settings import DeviceChoice
from saecli.attacks.settings import AttackSettings
from saecli.common.outputs import require_writable
from saecli.data.dataset import ImageSet
from saecli.evaluation.settings import EvaluationSettings
from saecli.judge.gate import Gate
from saecli.models.spec import ModelSpec
from saecli.threats.threat import Threat
from saecli.workflows.audit.audit import Request
from saecli.workflows.audit.settings import AuditSettings
from saecli.workflows.retrain.new_classes import TeamFiles
from saecli.workflows.retrain.outcome import Retrained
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
            retrained = job.deliver(retrained)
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
    to extend, if that isn't beside the models. Only a model that passes is written to `out`.
    """
    if Path(out).exists():
        raise InputError(f"{out} exists, and an update never replaces a release. Use another name.")
    given = test, pood, informed, train, attack, auditing, gate, evaluation
    request = Request.of(*given, work_folder(Path(out)) / "audit", device, listener)
    job = Job(models, train, request, settings or HardenSettings(), Path(out), add)
    files = TeamFiles(job.newest, job.added, Path(labels) if labels else None)
    require_writable([files.label_file if files.label_list_changes else None])
    with exclusive(job.work):
        retrained = job.run()
        if retrained.status == "passed" and not job.out.exists():
            retrained = job.deliver(retrained)
            files.enter(job.out)
    return retrained
