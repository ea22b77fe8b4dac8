"""From what the user asked to the threats and the claims of an audit. No work is done yet."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from cil_export.common.errors import InputError
from cil_export.common.events import Listener, Message
from saecli.attacks.settings import AttackSettings
from saecli.attacks.targets import ALL, expand_targets, with_classes_expanded
from saecli.data.dataset import ImageSet, by_class
from saecli.data.names import listing
from saecli.evaluation.matching import Outputs, is_of
from saecli.evaluation.releases import Releases
from saecli.judge.baseline import AUDIT_SLACK, Rise, StoredAudit
from saecli.judge.claims import Claim, accuracy_claims, rate_claims, require_a_claim_for_each
from saecli.judge.gate import Gate, Limits
from saecli.models.spec import ModelSpec
from saecli.threats.constraints import Constraint
from saecli.threats.goals import Goal, Target, goals_implied_by
from saecli.threats.threat import Knowledge, Release, Threat
from saecli.workflows.audit.settings import AuditSettings, typed_targets

_ATTACKERS: tuple[tuple[Release, int], ...] = ("first", 0), ("judged", -1)


def constraints_for(attack: AttackSettings, settings: AuditSettings) -> list[Constraint]:
    constraint = attack.constraint
    if not constraint.has_budget and (settings.search or settings.budgets):
        raise InputError("A --patch may have any colours, so it takes no --eps.")
    budgets = sorted(set(settings.budgets), reverse=True)
    return [constraint.model_copy(update={"eps": eps}) for eps in budgets] or [constraint]


def threats_for(
    releases: Releases,
    attack: AttackSettings,
    settings: AuditSettings,
    limits: Limits,
    is_informed: bool,
) -> list[Threat]:
    """A goal is attacked by each attacker whose release has it."""
    threats = []
    for goal in _goals(releases, attack, settings, limits):
        for constraint in constraints_for(attack, settings):
            threat = Threat(goal=goal, constraint=constraint, channel=releases.channel(-1))
            for release, number in _ATTACKERS:
                knowledge = Knowledge(
                    release=release, is_informed=is_informed and threat.needs_public_images
                )
                if has_goal(releases.outputs[number], goal):
                    threats.append(threat.with_(knowledge=knowledge))
        if not any(threat.goal == goal for threat in threats):
            raise InputError(f"Neither the first release nor the newest has learned {goal.name}.")
    return threats


def has_goal(outputs: Outputs, goal: Goal) -> bool:
    return not goal.classes or any(map(outputs.has_learned, goal.classes))


def _goals(
    releases: Releases, attack: AttackSettings, settings: AuditSettings, limits: Limits
) -> list[Goal]:
    first, last = releases.outputs[0].learned_names, releases.outputs[-1].learned_names
    everything = first if Target.direct_limit not in limits else last
    if Target.direct_limit in limits and limits.keys() & {Target.limit, *Target.mean_limits}:
        everything = [*first, *last]
    others = *attack.other_goals, *goals_implied_by(limits)
    goals = [with_classes_expanded(goal, last) for goal in others]
    for text in typed_targets(attack, settings, limits):
        # Checked first, so that a class called ALL hides no other.
        names = everything if text == ALL else expand_targets([text], [*first, *last], everything)
        goals += [Target(classes=(name,)) for name in names]
    return list(dict.fromkeys(map(releases.known_goal, goals)))


def claims_for(
    releases: Releases,
    threats: list[Threat],
    limits: Limits,
    gate: Gate,
    baseline: StoredAudit | None,
) -> list[Claim]:
    names = releases.names
    claims = accuracy_claims(limits, gate, names)
    for threat in threats:
        claims += rate_claims(threat, threat.limits, limits, gate, names)
    remedy = (
        "it needs a {flag} that the attacker's release has learned. For a newer class, limit the "
        "direct attacker, or give --leaked."
    )
    require_a_claim_for_each(limits, claims, remedy)
    if baseline:
        baseline.require_overlap(threats)
        claims += _rise_claims(releases, threats, claims, gate, baseline)
    return claims + _unjudged(threats, claims, limits, baseline)


def _rise_claims(
    releases: Releases,
    threats: list[Threat],
    limited: list[Claim],
    gate: Gate,
    baseline: StoredAudit,
) -> list[Claim]:
    """One for each threat that the baseline's newest release could have been attacked under."""
    classes = baseline.newest.classes_sha256
    then = next((outputs for outputs in releases.outputs if outputs.sha256 == classes), None)
    compared = []
    for threat in threats:
        old, is_limited = baseline.result_for(threat), any(c.threat == threat for c in limited)
        if old is None and then and not has_goal(then, threat.goal):
            continue
        # Beside its limits, that audit gave this figure one short attack, which asks nothing.
        is_aside = old and old.lower_bound and not old.verdict and baseline.had_limits
        if is_aside and not is_limited and baseline_release(releases, baseline) is None:
            text = (
                f"The {threat.knowledge.attacker} attack has no limit here or in the baseline, whose "
                "release is gone. So it isn't compared."
            )
            releases.listener(Message(text, warning=True))
            continue
        compared.append(threat)
    return [
        Rise(
            *("baseline", gate.tolerance, threat, -1, releases.names[-1]),
            needs_newest=True,
            earlier=partial(baseline.result_for, threat),
            comparisons=len(compared),
            slack=AUDIT_SLACK,
        )
        for threat in compared
    ]


def baseline_release(releases: Releases, baseline: StoredAudit) -> int | None:
    """Where the baseline's newest release stands among these, if it is still there."""
    numbers = range(len(releases))
    return next(
        (n for n in numbers if releases.open(n).file.sha256 == baseline.newest.sha256), None
    )


def _unjudged(
    threats: list[Threat], claims: list[Claim], limits: Limits, baseline: StoredAudit | None
) -> list[Claim]:
    """A goal that was named beside a limit, and that the limit can't reach, is no pass."""
    judged, found = {claim.threat.goal for claim in claims if claim.threat}, {}
    for threat in threats:
        goal = threat.goal
        settings = [
            name for name in limits if name in (goal.limit, goal.direct_limit, *goal.mean_limits)
        ]
        if goal not in judged and (settings or baseline):
            setting = next(iter(settings), "baseline")
            obstacle = (
                f"The release that this limit's attacker has doesn't know {goal.name}. Limit the "
                "other attacker too, give --leaked, or leave that class out."
                if settings
                else f"The baseline's release didn't know {goal.name}. Give it a limit."
            )
            claim = Claim(setting, limits.get(setting, 0), threat.having("first"), -1)
            found[goal] = replace(claim, obstacle=obstacle)
    return list(found.values())


def place_of(leaked: Path | None, models: Sequence[ModelSpec]) -> int:
    """Of the attacker's release: by its path, or else by its file's name."""
    if leaked is None:
        return 0
    places = [n for n, spec in enumerate(models) if spec.path.resolve() == leaked.resolve()]
    named = [n for n, spec in enumerate(models) if str(leaked) in (spec.path.name, spec.path.stem)]
    if len(places or named) != 1:
        names = listing([spec.path.name for spec in models])
        raise InputError(f"--leaked {leaked} must be one of the audited releases: {names}.")
    return (places or named)[0]


def set_examples_aside(
    images: ImageSet, classes: Sequence[str], listener: Listener
) -> tuple[ImageSet, ImageSet]:
    """The test images that are left, and the attacker's: every other one of those classes."""
    is_example = np.zeros(len(images), bool)
    for members in by_class(images.labels):
        is_example[members[1::2]] = True
    is_example &= is_of(images, expand_targets(classes, images.class_names))
    listener(
        Message(
            f"There is no training split, so the attacker gets {is_example.sum():,} of the "
            "protected images, and those aren't scored. --informed gives it others."
        )
    )
    return images.select(~is_example), images.select(is_example)
