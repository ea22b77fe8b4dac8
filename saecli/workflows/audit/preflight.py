"""What needs no attack: the checks of the set-up, and the claims on clean accuracy."""

from collections.abc import Sequence

import numpy as np

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message, ignore
from saecli.attacks.attacker import attacked_size
from saecli.common.intervals import near_chance
from saecli.common.names import listing
from saecli.data.dataset import ImageSet
from saecli.evaluation.bench import Bench
from saecli.evaluation.matching import Outputs
from saecli.evaluation.meanings import MIN_RECOGNITION, meaning_of
from saecli.evaluation.order import placements, unplaced
from saecli.evaluation.releases import Releases
from saecli.evaluation.result import ModelResult, Result
from saecli.evaluation.settings import EvaluationSettings
from saecli.judge.claims import Claim, CleanAccuracy
from saecli.judge.findings import Effect, Finding
from saecli.judge.gate import Gate
from saecli.judge.release_checks import ORDER_REMEDY, is_ruined_by_defense
from saecli.judge.sanity import BEFORE_ANY_ATTACK, findings
from saecli.models.classifier import OnnxClassifier
from saecli.models.spec import ModelSpec
from saecli.threats.goals import WrongAnswer
from saecli.threats.threat import Threat

SETUP_IMAGES = 2000
# Of the clean accuracy. Below it, what training must keep depends on how the head is read.
KEPT_AS_MULTI_LABEL = 2 / 3


def preflight(
    benches: list[Bench],
    threats: Sequence[Threat],
    claims: list[Claim],
    gate: Gate,
    listener: Listener,
) -> tuple[Result, list[Finding]]:
    """The releases without δ, and whatever would make attacking them a waste."""
    for bench in benches:  # too few images can look like chance, or leave an accuracy open
        suspect = _most_suspect(bench, threats)
        numbers, sample = range(len(bench.releases)), bench.gallery().images
        if not all(bench.releases.counted(suspect.goal, sample, n).any() for n in numbers):
            suspect = suspect.with_(goal=WrongAnswer())  # an old release lacks the goal's classes
        clean = bench.measure_clean(suspect)
        found = findings(clean, claims, gate, BEFORE_ANY_ATTACK)
        blockers = [finding for finding in found if any(map(finding.blocks, claims))]
        statuses = [claim.status(clean) for claim in claims if isinstance(claim, CleanAccuracy)]
        if not blockers and ("failed" in statuses or "inconclusive" not in statuses):
            break
    for text in (*clean.warnings, *(finding.text for finding in found if not blockers)):
        listener(Message(text, warning=True))
    if not blockers:
        _say_unrecognised(bench, claims, gate, listener)
    # Without a gate, only a model that is plainly guessing stops the work.
    is_guessing = any(
        near_chance(sum(model.top_interval or (1, 1)) / 2, 0, model.classes)
        for model in clean.models
        if model.clean_accuracy is not None and not is_ruined_by_defense(model)
    )
    for finding in found:
        if finding.effect == Effect.VOIDS and is_guessing and not claims:
            raise InputError(finding.text)
    return clean, blockers


def _say_unrecognised(bench: Bench, claims: list[Claim], gate: Gate, listener: Listener) -> None:
    """Of the newest release's targets. They are still attacked, which may prove a failure."""
    goals = dict.fromkeys(c.threat.goal for c in claims if c.threat and c.threat.goal.has_target)
    if gate.trust_target or not goals:
        return
    releases, gallery, names = bench.releases, bench.gallery(next(iter(goals))), []
    number, truth = len(releases) - 1, releases.outputs[-1].truth(gallery.images)
    answers = bench.answers(releases.pipeline(number), gallery)
    for goal in goals:
        wanted = releases.outputs[-1].outputs_of(goal.classes)
        recall, is_own, _ = meaning_of(releases, number, wanted, truth, answers)
        if wanted and (recall or 0) < MIN_RECOGNITION and not is_own:
            names.append(goal.name)
    if names:
        text = (
            f"Clean images don't show what {releases.names[-1]} means by {listing(names)}, so no "
            "claim on that can pass. If the labels are right, give --trust-target."
        )
        listener(Message(text, warning=True))


def check_setup(
    models: Sequence[ModelSpec], images: ImageSet, gate: Gate, listener: Listener, first: int = 0
) -> tuple[Sequence[ModelResult], bool]:
    """What would keep any gate from passing is an error, in the releases from `first` on.

    Gives their clean figures, and whether the scores show a single-label head that nobody has
    declared. All releases have a say in that, since a broken one may not fit its own kind of head.
    """
    size = attacked_size(OnnxClassifier(models[first]))
    settings = EvaluationSettings(limit=SETUP_IMAGES)
    releases = Releases(models[first:], images, size, settings, True, "cpu", listener)
    threats = [Threat.of_paper(name, 1) for name in releases.outputs[-1].learned_names]
    claim = Claim("max_direct_asr", 1, threats[0], -1, releases.names[-1], needs_newest=True)
    with Bench(releases) as bench:
        clean, blockers = preflight([bench], threats, [claim], gate, listener)
    if blockers:
        raise InputError(blockers[0].as_check().detail)
    heads = [releases.open(number).head for number in range(len(releases))]
    is_open = all(head.is_assumed and not head.squashed_by for head in heads)
    every = Releases(models, images, size, settings, True, "cpu", ignore) if first else releases
    others = every.as_multi_label()
    if others is None:
        return clean.models, is_open
    with Bench(Releases(others[first:], images, size, settings, True, "cpu", ignore)) as bench:
        as_others = bench.measure_clean(threats[0])
    top, exact = (result.models[-1].clean_accuracy or 0 for result in (clean, as_others))
    remedy = "Give --problem-type single-label if an image gets one answer, and multi-label if not."
    if exact < KEPT_AS_MULTI_LABEL * top:
        raise InputError(
            f"{releases.names[-1]} is right on {top:.0%} of the images if its top score is the "
            f"answer, and on {exact:.0%} if every score above the threshold is one. Its scores fit "
            f"both kinds of head. {remedy}"
        )
    text = "The scores fit a multi-label head too, so every audit must prove both readings."
    listener(Message(f"{text} {remedy}", warning=True))
    return clean.models, False


def order_doubts(models: Sequence[ModelSpec], gate: Gate) -> list[Finding]:
    """For work that passes over all of `models` but the last."""
    if gate.trust_order or len(models) < 2:
        return []
    placed = placements(models, [Outputs.of(OnnxClassifier(spec)) for spec in models])
    names = [models[number].path.name for number in unplaced(placed, -1)]
    if not names:
        return []
    text = (
        f"Nothing shows that {', '.join(names)} came before {models[-1].path.name}. {ORDER_REMEDY}"
    )
    return [Finding("order", text, Effect.BLOCKS, "trust_order")]


def first_in_doubt(releases: Releases, gate: Gate) -> list[Finding]:
    """The inherited attacker is given the first release, so it must really be the first."""
    later = [n for n in range(1, len(releases)) if 0 in unplaced(releases.placements, n)]
    if gate.trust_order or not later:
        return []
    text = (
        f"Nothing shows that {releases.names[0]}, which the attacker is given, came before "
        f"{releases.names[later[0]]}. {ORDER_REMEDY}"
    )
    return [Finding("order", text, Effect.BLOCKS_RATES, "trust_order")]


def _most_suspect(bench: Bench, threats: Sequence[Threat]) -> Threat:
    """The target whose output most surely belongs to another class, in any release."""
    targets = [threat for threat in threats if threat.goal.has_target]
    if not targets:
        return threats[0]
    suspicion, gallery = np.zeros(len(targets)), bench.gallery_of_every_class(targets[0].goal)
    for number, outputs in enumerate(bench.releases.outputs):
        truth = outputs.truth(gallery.images)
        clean = bench.answers(bench.releases.pipeline(number), gallery)[:, 0]
        width, known = len(outputs.classes) + 1, (truth >= 0) & (clean >= 0)
        (classes, answers), counts = np.unique(
            [truth[known], clean[known]], axis=1, return_counts=True
        )
        # One more in each class, so that a single image shows little.
        shares = counts / (np.bincount(truth[known], minlength=width)[classes] + 1)
        rival, own = np.zeros((2, width))
        np.maximum.at(rival, answers[classes != answers], shares[classes != answers])
        own[answers[classes == answers]] = shares[classes == answers]
        wanted = [outputs.output_of(threat.goal.classes[0]) for threat in targets]
        suspicion = np.maximum(suspicion, (rival - 2 * own)[wanted])
    return targets[int(suspicion.argmax())]
