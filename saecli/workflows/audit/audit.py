"""A release check: the cheap checks first, then every target attacked, measured and judged."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, ignore
from cil_export.common.settings import DeviceChoice
from saecli.attacks.attack import warn_of_blind_spots
from saecli.attacks.attacker import Attacker
from saecli.attacks.settings import AttackSettings
from saecli.attacks.targets import expand_targets, later_labels, learned_classes
from saecli.data.dataset import ImageSet
from saecli.data.names import listing
from saecli.evaluation.lineup import Lineup
from saecli.evaluation.predictions import wrapping_defense
from saecli.evaluation.result import Check
from saecli.evaluation.settings import DirectGate, EvaluationSettings, Gate
from saecli.models.spec import ModelSpec
from saecli.perturbations.provenance import ThreatModel
from saecli.workflows.audit.campaign import Campaign, direct_variant, inherited_variants
from saecli.workflows.audit.clock import Clock
from saecli.workflows.audit.looks import open_looks
from saecli.workflows.audit.outcome import Audit, worst_first
from saecli.workflows.audit.preflight import cheap_checks
from saecli.workflows.audit.schedule import Schedule
from saecli.workflows.audit.settings import DEFAULT_FOLDER, AuditSettings
from saecli.workflows.run_folder import RunFolder


def audit(
    models: Sequence[ModelSpec],
    images: ImageSet,
    pood: ImageSet,
    attack: AttackSettings,
    settings: AuditSettings | None = None,
    *,
    gate: Gate | None = None,
    evaluation: EvaluationSettings | None = None,
    informed: ImageSet | None = None,
    out: str | Path = DEFAULT_FOLDER,
    note: str | None = None,
    device: DeviceChoice = "auto",
    listener: Listener = ignore,
) -> Audit:
    """Attack `models[0]` towards `attack.target`, which may be "all", and judge the worst case.

    The attack is SAE+ unless its method is given. `informed` are images like the task's, for the
    attacker. `out` keeps each δ and result, so that a repeated audit resumes.
    """
    settings, gate = settings or AuditSettings(), gate or Gate()
    if not models or gate.baseline or gate.min_sasr is not None:
        raise InputError("An audit needs models, and its gate takes no baseline or min_sasr.")
    clock, evaluation = Clock(settings.time_limit, listener), evaluation or EvaluationSettings()
    limits = {"max_asr": settings.max_direct_asr, "max_sasr": None, "min_clean_accuracy": None}
    direct_gate = DirectGate(**gate.model_dump() | limits)
    is_gated = gate.is_set or direct_gate.is_set

    def attacker(spec: ModelSpec, own: ImageSet, threat_model: ThreatModel) -> Attacker:
        return Attacker(spec, own, later_labels(models), None, device, clock, threat_model)

    first, classes = attacker(models[0], pood, "inherited"), learned_classes(models[0])
    typed = expand_targets(settings.targets or [attack.target], classes)
    targets = list(dict.fromkeys(first.labels[first.output_of(name)] for name in typed))
    lineup = Lineup(models, images, first.size, evaluation, is_gated, device, clock)
    method = {} if "method" in attack.model_fields_set else {"method": "sae-plus"}
    defenses = [wrapping_defense(lineup.open(number), evaluation) for number in (-1, 0)]
    attack = attack.model_copy(update=method | {"defense": defenses[0] or defenses[1]})
    budgets, folder = settings.budgets or (attack.eps,), RunFolder(Path(out))

    with ExitStack() as files:
        looks = open_looks(lineup, is_gated, files)
        gates = [gate, *[direct_gate] * direct_gate.is_set]
        clean, blockers = cheap_checks(looks, targets, budgets[0], gates, clock)
        if blockers:
            return Audit(
                (), (), clean.models, len(classes), gate, direct_gate, (), (*targets,), blockers
            )

        warn_of_blind_spots(first, attack)
        attackers = [first, *([attacker(models[0], informed, "informed")] if informed else [])]
        if informed:
            attackers[1].scored = lineup.scored_hashes(0)
        variants, numbers = inherited_variants(attackers, attack), range(len(models))
        campaign = Campaign(variants, numbers, gate, looks, folder)
        direct = None
        try:
            last = attacker(models[-1], informed or pood, "direct")
            direct = _direct(last, attack, campaign, direct_gate, is_informed=bool(informed))
        except InputError as error:
            if direct_gate.is_set:
                raise
            clock(Message(f"There is no direct attack. {error}", warning=True))
        schedule = Schedule(campaign, direct, targets, budgets, settings, clock)
        schedule.run()

    covered = set(schedule.covered)
    uncovered = tuple(target for target in targets if target not in covered)
    results, peaks = (
        worst_first([own.model_copy(update={"note": note}) for own in found.values()], gate)
        for found in (schedule.results, schedule.peaks)
    )
    return Audit(
        results,
        worst_first([*schedule.direct_results.values()], direct_gate),
        clean.models,
        len(classes),
        gate,
        direct_gate,
        tuple(schedule.covered),
        uncovered,
        _coverage(schedule.covered, uncovered) if is_gated else (),
        attack.clip,
        peaks,
    )


def _direct(
    last: Attacker, attack: AttackSettings, inherited: Campaign, gate: Gate, is_informed: bool
) -> Campaign:
    lineup = inherited.looks[0].lineup
    if last.size != lineup.size:
        raise InputError(
            f"{last.classifier.path} takes another image size than the first model. Audit it alone."
        )
    if is_informed:
        last.drops_overlap, last.scored = False, lineup.scored_hashes(-1)
    variant = direct_variant(last, attack)
    last.model(variant.settings)  # a model without gradients is refused now
    folder = RunFolder(inherited.folder.path / "direct")
    return Campaign([variant], inherited.numbers[-1:], gate, inherited.looks, folder)


def _coverage(covered: Sequence[str], uncovered: Sequence[str]) -> tuple[Check, ...]:
    if not uncovered:
        return ()
    detail = (
        f"It covered {listing(covered) or 'no target'}, and stopped before {listing(uncovered)}. "
        "Repeat the command to go on, or name the targets that matter with --target."
    )
    return (Check(name="coverage", status="inconclusive", detail=detail),)
