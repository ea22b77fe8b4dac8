"""From what the user asked to the threats and the claims of an audit. No work is done yet."""

from collections.abc import Sequence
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
from saecli.judge.baseline import AUDIT_SLACK, Fall, Rise, RiseOfNewTarget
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
    for goal in _goals(releases, attack, settings, gate.rate_limits, comparison):
        for constraint in constraints_for(attack, settings):
            threat = Threat(goal=goal, constraint=constraint, channel=releases.channel(-1))
            for release, number in _ATTACKERS:
                has_images = is_informed or (release == "first" and bool(settings.backbone))
                knowledge = Knowledge(
                    release=release, is_informed=has_images and threat.needs_public_images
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
    # Beside limits, an audit needn't ask about newer classes. Those that it did are compared.
    if limits and comparison.stored.had_limits and comparison.number is None:
        asked = {name_key(result.target) for result in comparison.stored.results.values()}
        return [*first, *(name for name in last if name_key(name) in asked)]
    return [*first, *last]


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


def limit_claims(releases: Releases, threats: list[Threat], gate: Gate) -> list[Claim]:
    names, limits = releases.names, gate.rate_limits
    claims = accuracy_claims(gate, names[releases.first_real :])
    for threat in threats:
        first = releases.first_asked(threat.goal)
        each = rate_claims(threat, threat.limits, gate, names)
        claims += [claim for claim in each if (claim.release or 0) >= first]
    remedy = (
        "it needs a {flag} that the attacker's release has learned. For a newer class, limit the "
        "direct attacker, or give --leaked."
    )
    require_a_claim_for_each(limits, claims, remedy)
    # A goal that was named beside a limit, and that the limit can't reach, is no pass.
    for goal, threat in _unjudged(threats, claims).items():
        own = [
            name for name in limits if name in (goal.limit, goal.direct_limit, *goal.mean_limits)
        ]
        obstacle = (
            f"The release that this limit's attacker has doesn't know {goal.name}. Limit the "
            "other attacker too, give --leaked, or leave that class out."
        )
        claims += [Claim(name, limits[name], threat, -1, obstacle=obstacle) for name in own[:1]]
    return claims


def baseline_claims(
    threats: list[Threat], limited: list[Claim], gate: Gate, comparison: Comparison, searches: bool
) -> list[Claim]:
    comparison.stored.require_overlap(threats)
    claims = _rise_claims(threats, limited, gate, comparison)
    for goal, threat in _unjudged(threats, limited + claims).items():
        obstacle = f"The baseline's release didn't know {goal.name}. Give it a limit."
        claims.append(Claim("baseline", 0, threat, -1, obstacle=obstacle))
    compared = [claim.threat for claim in claims if claim.threat and claim.is_change and searches]
    return claims + _fall_claims(threats, compared, comparison)


def _unjudged(threats: list[Threat], claims: list[Claim]) -> dict[Goal, Threat]:
    judged = {claim.threat.goal for claim in claims if claim.threat}
    return {threat.goal: threat.having("first") for threat in threats if threat.goal not in judged}


def _rise_claims(
    threats: list[Threat], limited: list[Claim], gate: Gate, comparison: Comparison
) -> list[Claim]:
    """A target that the baseline's release didn't know needs one only if it has no limit."""
    baseline, name = comparison.stored, comparison.releases.names[-1]
    with_limits, known, new = {claim.threat for claim in limited}, [], []
    for threat in threats:
        old, is_limited = baseline.result_for(threat), threat in with_limits
        if old is None and not comparison.knows(threat.goal):
            new += [threat] if threat.goal.has_target and not is_limited else []
            continue
        # Neither audit asked about this attacker, so that one gave it a short attack at most.
        is_aside = baseline.had_limits and (old is None or (old.lower_bound and not old.verdict))
        if is_limited or not (is_aside and gate.rate_limits and comparison.number is None):
            known.append(threat)
    rises = [(Rise, threat, partial(comparison.earlier, threat)) for threat in known]
    for threat in new:
        if peers := [own for own in known if own.kind == threat.kind]:
            rises.append((RiseOfNewTarget, threat, partial(comparison.weakest_of, peers)))
    return [
        kind(
            *("baseline", gate.tolerance, threat, -1, name),
            needs_newest=True,
            earlier=earlier,
            comparisons=len(rises),
            slack=AUDIT_SLACK,
        )
        for kind, threat, earlier in rises
    ]


def _fall_claims(
    threats: list[Threat], searched: list[Threat], comparison: Comparison
) -> list[Claim]:
    """One for each breaking budget, then or now. A threat of its kind lends its evidence."""
    searches: dict[tuple[bool, str], dict[str, object]] = {}
    for threat in searched:
        attacker, goal = "direct" if threat.is_direct else "inherited", threat.goal.kind
        searches[threat.is_direct, goal] = {"attacker": attacker, "goal": goal}
    for stored in comparison.stored.searches:
        searches[stored["attacker"] == "direct", stored["goal"]] = stored
    claims: list[Claim] = []
    for kind, search in searches.items():
        own = [threat for threat in threats if (threat.is_direct, threat.goal.kind) == kind]
        lender = own[0] if own else threats[0].having("judged" if kind[0] else "first")
        obstacle = None if own else "This audit doesn't ask what the baseline's search did."
        budgets = partial(comparison.budgets, search)
        name = comparison.releases.names[-1]
        claims.append(Fall("baseline", LARGEST_SEARCHED, lender, -1, name, obstacle, True, budgets))
    return claims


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
