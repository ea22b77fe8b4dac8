"""A release check: list the claims, check the set-up, attack, and judge."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cil_export.common.devices import choose_device, default_preset
from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, ignore
from cil_export.common.settings import DeviceChoice, Preset
from saecli.attacks.attacker import attacked_size
from saecli.attacks.settings import AttackSettings
from saecli.data.dataset import ImageSet
from saecli.evaluation.releases import Releases
from saecli.evaluation.settings import EvaluationSettings
from saecli.judge.baseline import Fall, Rise, StoredAudit, require_sound
from saecli.judge.claims import Claim, rate_claims
from saecli.judge.findings import other_reading
from saecli.judge.forgetting import forgetting_claims, require_an_earlier_release
from saecli.judge.gate import Gate
from saecli.models.classifier import OnnxClassifier
from saecli.models.pipeline import typical_sizes
from saecli.models.runtime import uses_gpu
from saecli.models.spec import ModelSpec
from saecli.threats.channel import NO_UPLOAD
from saecli.threats.goals import Goal, WrongAnswer
from saecli.threats.threat import Knowledge, Threat
from saecli.workflows.audit import scope
from saecli.workflows.audit.agenda import Agenda, InShares
from saecli.workflows.audit.attackers import Attackers, AttackImages
from saecli.workflows.audit.clock import Clock, Stop
from saecli.workflows.audit.comparison import Comparison
from saecli.workflows.audit.ensemble import Ensembles
from saecli.workflows.audit.hardened_copy import can_be_hardened
from saecli.workflows.audit.held_out import never_trained_on, remember_fifth
from saecli.workflows.audit.outcome import Audit, smaller_budgets
from saecli.workflows.audit.preflight import first_in_doubt, order_doubts, preflight
from saecli.workflows.audit.run import Run, open_benches
from saecli.workflows.audit.settings import DEFAULT_FOLDER, AuditSettings
from saecli.workflows.audit.sharing import shared_out
from saecli.workflows.audit.stand_in import MOST_INFORMED_IMAGES, TRAINING_IMAGES, stand_in
from saecli.workflows.audit.summary import (
    breaking_budgets,
    conclusion,
    summarise,
    unattacked,
    with_recalls,
)
from saecli.workflows.audit.transformer_copy import needs_transformer
from saecli.workflows.ray_runner import on_cluster
from saecli.workflows.runner import Cluster


def audit(
    models: Sequence[ModelSpec],
    images: ImageSet,
    pood: ImageSet | None,
    attack: AttackSettings | Threat,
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
    images like the task's, for the attacker. Examples of protected classes and a stand-in's images
    come from those, else from `train`. Evasion and per-image attacks need no `pood`. `out` keeps
    each δ and result, so that a repeated audit resumes.
    """
    given = images, pood, informed, train, attack, settings, gate, evaluation
    request = Request.of(*given, Path(out), device, listener, note)
    request.settings.require_limit(request.gate)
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
    clock: Clock  # one for all the audits and training of a command
    note: str | None = None
    earlier: tuple[Path, ...] = ()  # other audits' folders, whose perturbations count here too

    @classmethod
    def of(
        cls,
        images: ImageSet,
        pood: ImageSet | None,
        informed: ImageSet | None,
        train: ImageSet | None,
        attack: AttackSettings | Threat,
        settings: AuditSettings | None,
        gate: Gate | None,
        evaluation: EvaluationSettings | None,
        out: Path,
        device: DeviceChoice,
        listener: Listener,
        note: str | None = None,
    ) -> "Request":
        """From the arguments that `audit`, `harden` and `update` share."""
        attack, gate = AttackSettings.of(attack), gate or Gate()
        if gate.min_sasr is not None:
            raise InputError("An audit's gate takes no min_sasr.")
        settings = settings or AuditSettings()
        if settings.backbone and (gate.max_sasr is not None or gate.baseline):
            raise InputError(
                "--max-sasr and --baseline would count the stand-in of --backbone as a release. "
                "Give --max-asr."
            )
        if attack.knowledge != Knowledge():
            raise InputError(
                "An audit takes its attackers from the gate's limits and the informed images. "
                "Leave the threat's knowledge out."
            )
        if "method" not in attack.model_fields_set:
            attack = attack.model_copy(update={"method": "sae-plus"})
        # Settled here, so that it is recorded: a GPU's attacker is another than a CPU's.
        preset = attack.preset or default_preset(choose_device(device))
        attack = attack.model_copy(update={"preset": preset})
        attack_images = AttackImages(pood, informed, informed or train)
        evaluation = _with_channel(evaluation or EvaluationSettings(), attack)
        clock = Clock(settings.time_limit, listener)
        images = never_trained_on(images, out, listener)
        return cls(
            images, attack_images, attack, settings, gate, evaluation, out, device, clock, note
        )

    @property
    def preset(self) -> Preset:
        assert self.attack.preset
        return self.attack.preset

    def with_(self, gate: dict[str, Any] | None = None, **settings: Any) -> "Request":
        changed = self.settings.model_copy(update=settings)
        return replace(self, gate=self.gate.model_copy(update=gate), settings=changed)

    def audit(self, models: Sequence[ModelSpec], attacks: bool = True) -> Audit:
        """Without `attacks`, only the claims on clean images can hold."""
        with _Auditor(self) as auditor:
            return auditor.audit(models, attacks)

    def estimate(self, models: Sequence[ModelSpec]) -> float:
        with _Auditor(self) as auditor:
            return auditor.plan(models).agenda.estimate()

    def attack_only(self, models: Sequence[ModelSpec], goals: Sequence[Goal], clock: Clock) -> None:
        """A worker's share of the audit. It judges nothing."""
        with _Auditor(replace(self, clock=clock)) as auditor, suppress(Stop):
            agenda = auditor.plan(models).agenda
            agenda.in_shares = lambda _: [goals]
            agenda.advance_together(agenda.only_measures and not self.settings.time_limit)


class _Plan(NamedTuple):
    agenda: Agenda
    claims: list[Claim]
    comparison: Comparison | None
    recorded: dict[str, Any]  # the settings


class _Auditor(ExitStack):
    """Holds the decoded images until it is closed."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self.request, self.clock, self.attack = request, request.clock, request.attack
        self.attack_images, self.practice_rows = request.attack_images, np.empty(0, int)
        practised = self.attack.examples if self.attack.constraint.is_universal else []
        if practised and self.attack_images.examples is None:
            examples = scope.set_examples_aside(request.images, practised, self.clock)
            self.attack_images = replace(self.attack_images, examples=examples)
            self.practice_rows = examples.rows

    def plan(self, models: Sequence[ModelSpec]) -> _Plan:
        request, settings, gate = self.request, self.request.settings, self.request.gate
        if not models:
            raise InputError("An audit needs models.")
        baseline = StoredAudit.read(gate.baseline) if gate.baseline else None
        require_sound([baseline.newest] if baseline else [], gate)
        if baseline and baseline.searches:
            settings = settings.model_copy(update={"search": True})
        models = models[scope.place_of(settings.leaked, models) :]
        require_an_earlier_release(gate, len(models))
        is_informed = request.attack_images.informed is not None
        if settings.backbone:
            models = [self._stand_in(settings.backbone, models), *models]
        size = attacked_size(OnnxClassifier(models[0]))
        releases = Releases(
            models,
            request.images,
            size,
            request.evaluation,
            gate.judges,
            request.device,
            self.clock,
        )
        releases.practice_rows = self.practice_rows
        if releases.images.part != request.images.part:  # a release has marked its fifth
            remember_fifth(request.out)
        parts = {
            "audit": settings,
            "attack": self.attack,
            "gate": gate,
            "evaluation": request.evaluation,
        }
        recorded = {part: values.model_dump(mode="json") for part, values in parts.items()}
        recorded["attack_images"] = self.attack_images.fingerprints(self.attack.other_goals)
        comparison = Comparison(baseline, releases, recorded) if baseline else None
        asked = releases, self.attack, settings, gate, is_informed
        threats = scope.threats_for(*asked, None)
        claims = scope.limit_claims(releases, threats, gate)
        if comparison:  # it may bring in more classes, but no limit gains a claim by that
            threats = scope.threats_for(*asked, comparison)
            claims += scope.baseline_claims(threats, claims, gate, comparison, settings.search)
        run = self._run(releases)
        for claim in claims:
            run.add_claim(claim)
        return _Plan(Agenda(run, threats, settings), claims, comparison, recorded)

    def _stand_in(self, backbone: str, models: Sequence[ModelSpec]) -> ModelSpec:
        """Its maker practises on the images that it was taught on, unless they have more."""
        request = self.request
        informed, images = request.attack_images.informed, request.attack_images.examples
        if images is None:
            raise InputError(
                "--backbone needs a few images of each class that aren't test images. Give "
                "--informed, or a --dataset with a training split."
            )
        count = TRAINING_IMAGES if informed is None else MOST_INFORMED_IMAGES
        where = request.out / "stand-ins", request.device, self.clock
        spec, photos = stand_in(backbone, models, images, count, request.images, *where)
        self.attack_images = replace(self.attack_images, informed=informed or photos)
        return spec

    def audit(self, models: Sequence[ModelSpec], attacks: bool = True) -> Audit:
        gate, note = self.request.gate, self.request.note
        connection = self.enter_context(ExitStack())
        in_shares = self._connect(models, connection) if attacks else None
        agenda, claims, comparison, recorded = self.plan(models)
        agenda.in_shares = in_shares or agenda.in_shares
        run, threats = agenda.run, agenda.threats
        blank = Audit((), (), (), gate, recorded)
        if gate.limits_forgetting:
            blank = with_recalls(
                blank, run.benches[-1], WrongAnswer(), run.releases.first_real, comparison
            )
            claims += forgetting_claims(blank.recalls, blank.baseline_recalls, gate)
        clean, blockers = preflight(run.benches, threats, claims, gate, self.clock)
        if claims:
            blockers += order_doubts(models[: len(models) - len(run.releases) + 1], gate)
        blank = replace(blank, models=clean.models)
        has_failed = any(claim.status(clean) == "failed" for claim in claims if not claim.threat)
        if blockers or not attacks or (has_failed and agenda.settings.fail_fast):
            return unattacked(blank, threats, claims, clean, blockers)

        agenda.work()
        obstacles = [evidence.obstacle for evidence in agenda.everything]
        if all(obstacles) and not claims:
            raise InputError(obstacles[0])
        self.clock.may_stop = False
        blank = replace(blank, searches=breaking_budgets(agenda))
        if comparison:
            comparison.new_searches = blank.searches
            self._complete(comparison, agenda, claims)
        self.clock.may_stop = False
        if not (blank.recalls or self.clock.is_over):  # on no more images than the attacks needed
            widest = max((row.sample for each in agenda.everything for row in each.rows), default=0)
            first = max(run.releases.first_real, len(run.releases) - 2)
            blank = with_recalls(blank, run.benches[widest], threats[0].goal, first, None)
        is_inherited = any(claim.threat and not claim.threat.is_direct for claim in claims)
        needs_first = is_inherited and not agenda.settings.leaked
        doubts = first_in_doubt(run.releases, gate) if needs_first else []
        outcome = summarise(blank, agenda, claims, clean, note, doubts)
        connection.close()  # the other reading makes its own
        is_open = outcome.status == "passed" or (outcome.searches and not self.clock.is_over)
        second = self._other_reading(run.releases, bool(outcome.searches)) if is_open else None
        if second is None:
            return outcome
        blank = replace(blank, searches=smaller_budgets(blank.searches, second.searches))
        is_measured = bool(second.worst_cases or not second.blockers)
        other = other_reading(second.claims, is_measured) if outcome.status == "passed" else doubts
        return summarise(blank, agenda, claims, clean, note, other)

    def _connect(self, models: Sequence[ModelSpec], connection: ExitStack) -> InShares | None:
        request = self.request
        if request.settings.ray is None:
            return None
        # A δ is known by the kind of device that made it, so the workers must take this one's.
        device: DeviceChoice = "cuda" if uses_gpu(request.device) else "cpu"
        cluster = on_cluster(Cluster(ray=request.settings.ray), device, request.out, self.clock)
        travelling = replace(request, device=device, clock=Clock(None, ignore))
        attack = partial(travelling.attack_only, models)
        return partial(shared_out, connection.enter_context(cluster), attack, self.clock)

    def _run(self, releases: Releases) -> Run:
        request, size = self.request, releases.size
        ensembles = Ensembles(self.attack, request.preset, size, len(releases.outputs[-1].classes))
        if len(releases) > 1 and self.attack.constraint.is_universal:
            ensembles = ensembles._replace(can_harden=can_be_hardened(releases.open(0)))
            ensembles = ensembles._replace(needs_transformer=needs_transformer(releases))
        if releases.channel(-1).steps:
            ensembles = ensembles._replace(photo_sizes=typical_sizes(releases.sample, size))
        elif not releases.open(-1).file.has_attention:
            ensembles = ensembles._replace(may_crop=True)
        return Run(
            Attackers(releases, self.attack_images, request.out, request.earlier),
            ensembles,
            open_benches(releases, self.attack.constraint.is_universal, self),
            request.gate,
            self.clock,
        )

    def _complete(self, comparison: Comparison, agenda: Agenda, claims: list[Claim]) -> None:
        """What the baseline lacks, cut short or asked otherwise is measured now on its release."""
        run, stored, number = agenda.run, comparison.stored, comparison.number
        compared, gaps, is_other_question = {}, [], comparison.asks_less(agenda.threats)
        for claim in claims:
            if not (isinstance(claim, Rise) and claim.is_paired and claim.threat):
                continue
            if run.evidence(claim.threat).rows:
                widest = max(run.evidence(claim.threat).rows, key=lambda row: row.sample)
                compared[claim.threat], old = widest.result, claim.earlier()
                is_unanswered = claim.figure(widest.result) is None
                is_other_question |= is_unanswered
                is_whole = widest.sample == len(run.benches) - 1
                if is_whole and (is_unanswered or (old and old.lower_bound)):
                    gaps.append(claim.threat)
        comparison.old_searches = [] if is_other_question else stored.searches
        searches = any(isinstance(claim, Fall) and not claim.budgets()[0] for claim in claims)
        if number is None or not (gaps or searches):
            return
        name = run.releases.names[number]
        self.clock(Message(f"The baseline doesn't answer all of this, so {name} is attacked too."))
        # Its defense was part of that release.
        defense = stored.settings.get("evaluation", {}).get("defense")
        settings = run.releases.settings.model_copy(update={"defense": defense})
        earlier = self._run(run.releases.until(number, settings))
        threats = list(compared) if searches else gaps
        for threat in threats if searches else ():  # the limits steer a search
            for claim in rate_claims(threat, threat.limits, run.gate, earlier.releases.names):
                earlier.add_claim(claim)
        again = Agenda(earlier, threats, AuditSettings(search=searches, compares=True))
        again.work(announces=False)
        run.store.held |= {
            source: held for source, held in earlier.store.held.items() if isinstance(source, Path)
        }
        agenda.try_the_rest()
        self.clock.may_stop = False
        for threat in gaps:
            if earlier.evidence(threat).is_finished:
                same = {"images_sha256": compared[threat].images_sha256}  # at any model's size
                result = conclusion(earlier, threat, []).model_copy(update=same)
                comparison.remeasured[threat] = result
        if searches:
            found = breaking_budgets(again)
            comparison.old_searches = [search.content() for search in found if search.is_whole]

    def _other_reading(self, releases: Releases, searches: bool) -> Audit | None:
        others = releases.as_multi_label()
        if others is None:
            return None
        text = "The scores fit a multi-label head too, so that reading is audited as well."
        self.clock(Message(f"{text} --problem-type saves that time."))
        request = self.request.with_(fail_fast=not searches, search=searches, leaked=None)
        return self.enter_context(_Auditor(request)).audit(others[releases.first_real :])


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
