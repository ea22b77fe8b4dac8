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
from saecli.common.names import listing, name_key
from saecli.data.dataset import ImageSet, by_class
from saecli.evaluation.matching import is_of
from saecli.evaluation.releases import Releases
from saecli.judge.baseline import AUDIT_SLACK, Fall, Rise
from saecli.judge.claims import Claim, accuracy_claims, rate_claims, require_a_claim_for_each
from saecli.judge.gate import Gate, Limits
from saecli.models.spec import ModelSpec
from saecli.threats.constraints import Constraint
from saecli.threats.goals import Goal, Target, goals_implied_by
from saecli.threats.threat import Knowledge, Release, Threat
from saecli.workflows.audit.comparison import Comparison
from saecli.workflows.audit.settings import LARGEST_SEARCHED, AuditSettings, typed_targets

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
    gate: Gate,
    is_informed: bool,
    comparison: Comparison | None,
) -> list[Threat]:
    """A goal is attacked by each attacker whose release has it."""
    threats = []
    for goal in _goals(releases, attack, settings, gate.limits, comparison):
        for constraint in constraints_for(attack, settings):
            threat = Threat(goal=goal, constraint=constraint, channel=releases.channel(-1))
            for release, number in _ATTACKERS:
                knowledge = Knowledge(
                    release=release, is_informed=is_informed and threat.needs_public_images
                )
                if releases.outputs[number].can_serve(goal.classes):
                    threats.append(threat.with_(knowledge=knowledge))
        if not any(threat.goal == goal for threat in threats):
            raise InputError(f"Neither the first release nor the newest has learned {goal.name}.")
    return threats


def _every_target(
    releases: Releases, limits: Limits, comparison: Comparison | None, is_typed: bool
) -> list[str]:
    """The classes of each attacker that the gate asks about."""
    first, last = releases.outputs[0].learned_names, releases.outputs[-1].learned_names
    if Target.direct_limit in limits:
        is_both = limits.keys() & {Target.limit, *Target.mean_limits}
        return [*first, *last] if is_both else last
    if comparison is None:
        return [*first, *last] if is_typed and not limits else first
    # Beside its limits, that audit never asked about newer classes, and now nothing can.
    if comparison.stored.had_limits and comparison.number is None:
        return first
    known = [name for name in last if comparison.knows(Target(classes=(name,)))]
    new = [name for name in last if name not in known]
    if new:
        text = (
            f"The baseline's release didn't know {listing(new)}, so only a limit can judge those."
        )
        releases.listener(Message(text, warning=True))
    return [*first, *known]


def _goals(
    releases: Releases,
    attack: AttackSettings,
    settings: AuditSettings,
    limits: Limits,
    comparison: Comparison | None,
) -> list[Goal]:
    first, last = releases.outputs[0].learned_names, releases.outputs[-1].learned_names
    is_typed = bool(settings.targets or attack.target)
    everything = partial(_every_target, releases, limits, comparison, is_typed)
    others = *attack.other_goals, *goals_implied_by(limits)
    goals = [with_classes_expanded(goal, last) for goal in others]
    for text in typed_targets(attack, settings, limits):
        # Checked first, so that a class called ALL hides no other.
        every = everything() if name_key(text) == ALL else []
        names = every if text == ALL else expand_targets([text], [*first, *last], every)
        goals += [Target(classes=(name,)) for name in names]
    return list(dict.fromkeys(map(releases.known_goal, goals)))


def claims_for(
    releases: Releases, threats: list[Threat], gate: Gate, comparison: Comparison | None
) -> list[Claim]:
    names, limits = releases.names, gate.limits
    claims = accuracy_claims(gate, names)
    for threat in threats:
        claims += rate_claims(threat, threat.limits, gate, names)
    remedy = (
        "it needs a {flag} that the attacker's release has learned. For a newer class, limit the "
        "direct attacker, or give --leaked."
    )
    require_a_claim_for_each(limits, claims, remedy)
    if comparison:
        comparison.stored.require_overlap(threats)
        claims += _rise_claims(threats, claims, gate, comparison)
    claims += _unjudged(threats, claims, limits, comparison is not None)
    return claims + (_fall_claims(threats, comparison) if comparison else [])


def _rise_claims(
    threats: list[Threat], limited: list[Claim], gate: Gate, comparison: Comparison
) -> list[Claim]:
    """One for each threat that the baseline's newest release could have been attacked under."""
    baseline, releases, compared = comparison.stored, comparison.releases, []
    for threat in threats:
        old, is_limited = baseline.result_for(threat), any(c.threat == threat for c in limited)
        if old is None and not comparison.knows(threat.goal):
            continue
        # Beside its limits, that audit gave this figure one short attack, which asks nothing.
        is_aside = old and old.lower_bound and not old.verdict and baseline.had_limits
        if is_aside and not is_limited and comparison.number is None:
            text = (
                f"The {threat.knowledge.attacker} attack has no limit here or in the baseline, "
                "whose release is gone. So it isn't compared."
            )
            releases.listener(Message(text, warning=True))
            continue
        compared.append(threat)
    return [
        Rise(
            *("baseline", gate.tolerance, threat, -1, releases.names[-1]),
            needs_newest=True,
            earlier=partial(comparison.earlier, threat),
            comparisons=len(compared),
            slack=AUDIT_SLACK,
        )
        for threat in compared
    ]


def _fall_claims(threats: list[Threat], comparison: Comparison) -> list[Claim]:
    """One for each of the baseline's breaking budgets. A threat of its kind lends its evidence."""
    claims: list[Claim] = []
    for search in comparison.stored.searches:
        kind = search["attacker"] == "direct", search["goal"]
        own = [threat for threat in threats if (threat.is_direct, threat.goal.kind) == kind]
        lender = own[0] if own else threats[0].having("judged" if kind[0] else "first")
        obstacle = None if own else "This audit doesn't ask what the baseline's search did."
        budgets = partial(comparison.budgets, search)
        name = comparison.releases.names[-1]
        claims.append(Fall("baseline", LARGEST_SEARCHED, lender, -1, name, obstacle, True, budgets))
    return claims


def _unjudged(
    threats: list[Threat], claims: list[Claim], limits: Limits, has_baseline: bool
) -> list[Claim]:
    """A goal that was named beside a limit, and that the limit can't reach, is no pass."""
    judged, found = {claim.threat.goal for claim in claims if claim.threat}, {}
    for threat in threats:
        goal = threat.goal
        settings = [
            name for name in limits if name in (goal.limit, goal.direct_limit, *goal.mean_limits)
        ]
        if goal not in judged and (settings or has_baseline):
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


def set_examples_aside(images: ImageSet, classes: Sequence[str], listener: Listener) -> ImageSet:
    """Half of the test images of those classes, for the attacker."""
    is_example, random = np.zeros(len(images), bool), np.random.RandomState(0)
    for members in by_class(images.labels):
        is_example[random.permutation(members)[: len(members) // 2]] = True
    is_example &= is_of(images, expand_targets(classes, images.class_names))
    listener(
        Message(
            f"There is no training split, so the attacker gets {is_example.sum():,} of the "
            "protected images, and its rate is that of the others. --informed gives it others."
        )
    )
    return images.select(is_example)
