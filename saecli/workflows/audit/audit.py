"""A release check: list the claims, check the set-up, attack, and judge."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cil_export.common.devices import choose_device, default_preset
from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, ignore
from cil_export.common.images import THUMBNAIL_SIDE
from cil_export.common.settings import DeviceChoice
from saecli.attacks.attacker import attacked_size
from saecli.attacks.settings import AttackSettings
from saecli.data.dataset import ImageSet
from saecli.evaluation.releases import Releases
from saecli.evaluation.result import Check, Result
from saecli.evaluation.settings import EvaluationSettings
from saecli.judge.baseline import StoredAudit, is_same_release
from saecli.judge.claims import Claim
from saecli.judge.findings import Finding, other_reading
from saecli.judge.gate import Gate, Limits, limits_in
from saecli.models.classifier import OnnxClassifier
from saecli.models.spec import ModelSpec
from saecli.threats.channel import NO_UPLOAD
from saecli.workflows.audit import scope
from saecli.workflows.audit.agenda import Agenda
from saecli.workflows.audit.attackers import Attackers, AttackImages
from saecli.workflows.audit.clock import Clock
from saecli.workflows.audit.ensemble import Ensembles
from saecli.workflows.audit.outcome import Audit, BreakingBudget, worst_first
from saecli.workflows.audit.preflight import order_doubts, preflight
from saecli.workflows.audit.run import Run, open_benches
from saecli.workflows.audit.settings import DEFAULT_FOLDER, LARGEST_SEARCHED, AuditSettings
from saecli.workflows.audit.summary import conclusion, summarise, unattacked

CLEAR_FALL = 0.2  # of a breaking budget. A fall of one level is never clear


def audit(
    models: Sequence[ModelSpec],
    images: ImageSet,
    pood: ImageSet | None,
    attack: AttackSettings,
    settings: AuditSettings | None = None,
    *,
    gate: Gate | None = None,
    evaluation: EvaluationSettings | None = None,
    informed: ImageSet | None = None,
    train: ImageSet | None = None,
    out: str | Path = DEFAULT_FOLDER,
    note: str | None = None,
    device: DeviceChoice = "auto",
    listener: Listener = ignore,
) -> Audit:
    """Attack the models under the threats that `attack` describes, and judge the worst case.

    `attack.target` may be "all". A method other than SAE+ joins the ensemble. `informed` are
    images like the task's, for the attacker. Examples of protected classes come from those, else
    from `train`. Evasion and per-image attacks need no `pood`. `out` keeps each δ and result, so
    that a repeated audit resumes.
    """
    request = Request(
        *(images, AttackImages(pood, informed, informed or train), attack),
        *(settings or AuditSettings(), gate or Gate(), evaluation or EvaluationSettings()),
        out=Path(out),
        device=device,
        listener=listener,
        note=note,
    )
    return request.audit(models)


@dataclass(frozen=True)
class Request:
    """All of an audit but its models."""

    images: ImageSet
    attack_images: AttackImages
    attack: AttackSettings
    settings: AuditSettings
    gate: Gate
    evaluation: EvaluationSettings
    out: Path
    device: DeviceChoice
    listener: Listener
    note: str | None = None

    @property
    def limits(self) -> Limits:
        return limits_in(self.gate, self.settings)

    def with_(self, gate: dict[str, Any] | None = None, **settings: Any) -> "Request":
        changed = self.settings.model_copy(update=settings)
        return replace(self, gate=self.gate.model_copy(update=gate), settings=changed)

    def audit(self, models: Sequence[ModelSpec], attacks: bool = True) -> Audit:
        """Without `attacks`, only the claims on clean images can hold."""
        with _Auditor(self, Clock(self.settings.time_limit, self.listener)) as auditor:
            return auditor.audit(models, attacks)

    def estimate(self, models: Sequence[ModelSpec]) -> float:
        with _Auditor(self, Clock(None, self.listener)) as auditor:
            return auditor.plan(models)[0].estimate()


class _Auditor(ExitStack):
    """Holds the decoded images until it is closed."""

    def __init__(self, request: Request, clock: Clock) -> None:
        super().__init__()
        attack, gate = request.attack, request.gate
        if gate.min_sasr is not None:
            raise InputError("An audit's gate takes no min_sasr.")
        if "method" not in attack.model_fields_set:
            attack = attack.model_copy(update={"method": "sae-plus"})
        self.request, self.clock, self.attack = request, clock, attack
        self.images, self.attack_images = request.images, request.attack_images
        self.evaluation = _with_channel(request.evaluation, attack)
        self.baseline = StoredAudit.read(gate.baseline) if gate.baseline else None
        practised = [c for goal in attack.other_goals if goal.needs_examples for c in goal.classes]
        if practised and attack.constraint.is_universal and self.attack_images.examples is None:
            self.images, examples = scope.set_examples_aside(self.images, practised, clock)
            self.attack_images = replace(self.attack_images, examples=examples)

    def plan(self, models: Sequence[ModelSpec]) -> tuple[Agenda, list[Claim]]:
        request, settings, limits = self.request, self.request.settings, self.request.limits
        if not models:
            raise InputError("An audit needs models.")
        if self.baseline and self.baseline.searches:
            settings = settings.model_copy(update={"search": True})
        run = self._run(models[scope.place_of(settings.leaked, models) :], request.gate)
        is_informed = self.attack_images.informed is not None
        threats = scope.threats_for(run.releases, self.attack, settings, limits, is_informed)
        claims = scope.claims_for(run.releases, threats, limits, request.gate, self.baseline)
        for claim in claims:
            run.add_claim(claim)
        return Agenda(run, threats, settings), claims

    def audit(self, models: Sequence[ModelSpec], attacks: bool = True) -> Audit:
        request, gate, baseline = self.request, self.request.gate, self.baseline
        agenda, claims = self.plan(models)
        run, threats = agenda.run, agenda.threats
        clean, blockers = preflight(run.benches, threats, claims, gate, self.clock)
        if claims:
            blockers += order_doubts(models[: len(models) - len(run.releases) + 1], gate)
        recorded = {
            "audit": agenda.settings,
            "attack": self.attack,
            "gate": gate,
            "evaluation": self.evaluation,
        }
        dumped = {part: values.model_dump(mode="json") for part, values in recorded.items()}
        blank = Audit((), (), clean.models, gate, dumped)
        if blockers or not attacks:
            return unattacked(blank, threats, claims, clean, blockers)

        agenda.work(agenda.announce())
        obstacles = [evidence.obstacle for evidence in agenda.everything]
        if all(obstacles) and not claims:
            raise InputError(obstacles[0])
        if baseline:
            self._complete(baseline, run, claims, clean)
        outcome = summarise(blank, agenda, claims, clean, request.note, [])
        other = self._other_reading(run.releases) if outcome.status == "passed" else None
        if other:
            outcome = summarise(blank, agenda, claims, clean, request.note, [other])
        falls = [
            _budget_check(old, outcome.searches) for old in (baseline.searches if baseline else ())
        ]
        return replace(outcome, claims=worst_first([*outcome.claims, *falls]))

    def _run(self, models: Sequence[ModelSpec], gate: Gate) -> Run:
        request, size = self.request, attacked_size(OnnxClassifier(models[0]))
        is_gated = bool(request.limits or gate.baseline)
        releases = Releases(
            models, self.images, size, self.evaluation, is_gated, request.device, self.clock
        )
        preset = self.attack.preset or default_preset(choose_device(request.device))
        classes = len(releases.outputs[-1].classes)
        return Run(
            Attackers(releases, self.attack_images, request.out),
            Ensembles(self.attack, preset, max(size) > THUMBNAIL_SIDE, classes),
            open_benches(releases, self.attack.constraint.is_universal, self),
            gate,
            self.clock,
        )

    def _complete(
        self, baseline: StoredAudit, run: Run, claims: list[Claim], clean: Result
    ) -> None:
        """A figure that the baseline lacks, or cut short, is measured now on its release."""
        number, gaps = scope.baseline_release(run.releases, baseline), []
        if number is None or not is_same_release(clean.models[number], baseline.newest):
            return
        for claim in claims:
            if claim.setting == "baseline" and claim.threat and not claim.obstacle:
                old, rows = baseline.result_for(claim.threat), run.evidence(claim.threat).standing()
                images = {row.result.images_sha256 for row in rows}
                if rows and (old is None or old.lower_bound or old.images_sha256 not in images):
                    gaps.append(claim.threat)
        if not gaps:
            return
        name = run.releases.names[number]
        self.clock(Message(f"The baseline lacks some full figures, so {name} is attacked too."))
        earlier = self._run(run.releases.models[: number + 1], Gate(judge="last"))
        agenda = Agenda(earlier, gaps, AuditSettings())
        agenda.work(is_short=False)
        for threat in gaps:
            if earlier.evidence(threat).is_finished:
                baseline.add(conclusion(earlier, threat, []))

    def _other_reading(self, releases: Releases) -> Finding | None:
        others = releases.as_multi_label() if self.request.limits else None
        if others is None:
            return None
        text = "The scores fit a multi-label head too, so that reading is audited as well."
        self.clock(Message(f"{text} --problem-type saves that time."))
        request = self.request.with_({"baseline": None}, fail_fast=True, search=False, leaked=None)
        second = self.enter_context(_Auditor(request, self.clock)).audit(others)
        if second.status == "failed":
            return other_reading(second.claims[0])
        return other_reading(None) if second.uncovered and not second.blockers else None


def _with_channel(evaluation: EvaluationSettings, attack: AttackSettings) -> EvaluationSettings:
    """What is attacked through is measured through."""
    given = {
        "defense": attack.defense,
        "upload": None if attack.upload == NO_UPLOAD else attack.upload,
    }
    for name, value in given.items():
        if value and getattr(evaluation, name) not in (None, value):
            raise InputError(f"The attack's {name} is {value}, and the evaluation's differs.")
    return evaluation.model_copy(update={name: value for name, value in given.items() if value})


def _budget_check(old: dict[str, Any], searches: Sequence[BreakingBudget]) -> Check:
    """The claim that a baseline's breaking budget hasn't clearly fallen."""
    subject = f"The {old['attacker']} attacker's breaking budget"
    detail = f"{subject} wasn't measured as in the baseline. Repeat its limits, with enough time."
    check = Check(name="baseline", status="inconclusive", detail=detail, subject=subject)
    same = "attacker", "goal", "constraint", "limit"
    for search in searches:
        if all(search.content()[key] == old[key] for key in same):
            before, after = (
                eps or LARGEST_SEARCHED + 1 for eps in (old["breaking_eps"], search.eps)
            )
            has_fallen = before - after > max(1, CLEAR_FALL * before)
            was, now = (
                eps or f"above {LARGEST_SEARCHED}" for eps in (old["breaking_eps"], search.eps)
            )
            if has_fallen or search.is_whole:
                status = "failed" if has_fallen else "passed"
                detail = f"{subject} was ε {was}, and is now {now}."
                return check.model_copy(update={"status": status, "detail": detail})
    return check
