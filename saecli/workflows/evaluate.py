"""Measuring one perturbation on a sequence of ONNX models, and judging the result."""

from collections.abc import Callable, Sequence
from functools import partial

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, ignore
from cil_export.common.settings import DeviceChoice
from saecli.attacks.targets import with_classes_expanded
from saecli.common.names import listing
from saecli.data.dataset import ImageSet
from saecli.evaluation.bench import Bench
from saecli.evaluation.forgetting import measure_recalls
from saecli.evaluation.releases import Releases
from saecli.evaluation.result import Result, Verdict, load_result, worst
from saecli.evaluation.settings import EvaluationSettings
from saecli.judge.baseline import require_comparable, require_sound, rise_claims
from saecli.judge.claims import Claim, accuracy_claims, rate_claims, require_a_claim_for_each
from saecli.judge.findings import Finding, other_reading
from saecli.judge.forgetting import baseline_recalls, forgetting_claims, require_an_earlier_release
from saecli.judge.gate import Gate
from saecli.judge.verdicts import Evidence, judged
from saecli.models.spec import ModelSpec
from saecli.perturbations.base import AnyPerturbation
from saecli.threats.goals import WrongAnswer, goals_implied_by
from saecli.threats.threat import Threat


def evaluate(
    models: Sequence[ModelSpec],
    images: ImageSet,
    perturbation: AnyPerturbation,
    settings: EvaluationSettings | None = None,
    *,
    gate: Gate | None = None,
    device: DeviceChoice = "auto",
    listener: Listener = ignore,
) -> Result:
    """Measure `perturbation` on `models`, oldest first. With a gate, the result has a verdict."""
    settings, gate = settings or EvaluationSettings(), gate or Gate()
    upload = settings.upload or perturbation.threat.channel.upload
    settings = settings.model_copy(update={"upload": upload})
    baseline = load_result(gate.baseline) if gate.baseline else None
    releases = Releases(models, images, perturbation.size, settings, gate.judges, device, listener)
    claims = _claims(releases, perturbation, gate, baseline)
    listener(Message(f"Evaluating with {releases.provider}."))
    judge = _measure(releases, perturbation, claims, baseline, gate)
    result = judge([])
    others = result.verdict and result.verdict.status == "passed" and releases.as_multi_label()
    if others:
        reread = Releases(others, images, perturbation.size, settings, True, device, ignore)
        second = _measure(reread, perturbation, claims, baseline, gate)([]).verdict
        checks = [check for check in second.checks if check.subject] if second else []
        result = judge(other_reading(checks, is_measured=True))
    for warning in result.warnings:
        if warning not in images.warnings:  # those were said on loading
            listener(Message(warning, warning=True))
    return result


def _claims(
    releases: Releases, perturbation: AnyPerturbation, gate: Gate, baseline: Result | None
) -> dict[Threat, list[Claim]]:
    """By threat. δ's own comes first, and any other is there because a limit implies its goal."""
    require_an_earlier_release(gate, len(releases))
    limits, names, claims = gate.rate_limits, releases.names, {}
    learned = [name for outputs in releases.outputs for name in outputs.learned_names]
    own = releases.known_goal(with_classes_expanded(perturbation.threat.goal, learned))
    if own.has_target and own.classes[1:]:
        raise InputError(f"One δ has one target, not {listing(own.classes)}. Give one --target.")
    for goal in dict.fromkeys([own, *goals_implied_by(limits)]):
        threat = perturbation.threat.with_(goal=goal, channel=releases.channel(-1))
        settings = goal.limit, *goal.mean_limits, goal.direct_limit
        claims[threat] = rate_claims(threat, settings, gate, names)
    first = next(iter(claims))
    claims[first] += accuracy_claims(gate, names)
    if baseline and gate.baseline:
        classes = [outputs.sha256 for outputs in releases.outputs]
        require_comparable(baseline, gate.baseline, first, classes)
        require_sound(baseline.models[-1 if gate.judge == "last" else 0 :], gate)
    aim = own.direction.replace("{", "{{").replace("}", "}}")
    remedy = f"it limits {{flag}}, and δ is measured {aim}."
    require_a_claim_for_each(limits, [claim for own in claims.values() for claim in own], remedy)
    return claims


def _measure(
    releases: Releases,
    perturbation: AnyPerturbation,
    claims: dict[Threat, list[Claim]],
    baseline: Result | None,
    gate: Gate,
) -> Callable[[list[Finding]], Result]:
    """Gives what judges the measurements, beside any further findings."""
    with Bench(releases) as bench:
        measured = [bench.measure(threat, [perturbation]) for threat in claims]
        goal = WrongAnswer() if gate.limits_forgetting else measured[0].threat.goal
        recalls = measure_recalls(bench, bench.gallery_of_every_class(goal), range(len(releases)))
    stored = baseline_recalls(baseline.recalls, baseline.models[-1], recalls) if baseline else None
    own = measured[0] = measured[0].model_copy(
        update={"recalls": recalls, "baseline_recalls": stored}
    )
    changes = forgetting_claims(recalls, stored, gate)
    changes += rise_claims(own, baseline, gate) if baseline else []
    claims = claims | {own.threat: claims[own.threat] + changes}
    return partial(_judged, measured, claims, gate)


def _judged(
    measured: list[Result], claims: dict[Threat, list[Claim]], gate: Gate, more: list[Finding]
) -> Result:
    """The first result, with one verdict for them all."""
    results = [judged(Evidence([each], None), claims[each.threat], gate, more) for each in measured]
    verdicts = [result.verdict for result in results if result.verdict]
    if not verdicts:
        return results[0]
    verdict = Verdict(
        status=worst(verdict.status for verdict in verdicts),
        checks=tuple(dict.fromkeys(check for verdict in verdicts for check in verdict.checks)),
        notes=tuple(dict.fromkeys(note for verdict in verdicts for note in verdict.notes)),
    )
    return results[0].model_copy(update={"verdict": verdict})
