"""The report on an audit, and on several that compare defenses."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import PurePath

from saecli.common.budget import flag_of
from saecli.data.names import listing, short_name
from saecli.evaluation.result import Check, Result, release_names
from saecli.judge.sanity import overrides
from saecli.report import wording
from saecli.report.blocks import (
    Banner,
    Block,
    Chart,
    Command,
    Facts,
    Heading,
    Paragraph,
    Photo,
    Photos,
    Reason,
    Report,
    Table,
)
from saecli.report.claims import claim_blocks, figure_of, tally, worst_of_each
from saecli.report.result import photo_blocks
from saecli.report.wording import percent
from saecli.report.writing import charts
from saecli.threats.goals import GOALS
from saecli.threats.threat import Threat
from saecli.workflows.audit.outcome import Audit, BreakingBudget, WorstCase, overall_status
from saecli.workflows.audit.settings import LARGEST_SEARCHED

MOST_BARS = 20
MOST_LINES = 10
_CONSTRAINTS = {
    "universal": ("One pattern for all images", "no --patch or --per-image"),
    "per-image": ("A pattern made for each image", "--per-image"),
    "patch": ("A sticker", "--patch 5%"),
}


def audit_report(audit: Audit, command: str = "", next_steps: Sequence[Command] = ()) -> Report:
    summary: list[Block] = [Banner(_title(audit), opening(audit), audit.status)]
    summary += claim_blocks(audit.claims, audit.blockers) if audit.claims else [_goals(audit)]
    summary += findings(audit)
    if not audit.claims:
        summary.append(Paragraph("No gate was asked for. --max-asr sets one.", "quiet"))
    checks = *audit.blockers, *audit.claims
    return Report("audit", [*summary, *next_steps], details(audit, command), checks)


def _title(audit: Audit) -> str:
    if audit.claims:
        return tally(audit.claims)
    goals = dict.fromkeys(wording.goal_title(r.threat) for r in (*audit.results, *audit.direct))
    return f"Measured {listing(list(goals), 3)}"


def opening(audit: Audit) -> str:
    """What an attacker could do to which release, how often, and whether that is allowed."""
    if not audit.claims:
        return " ".join(_story_of(audit, case) for case in audit.worst_cases[:1])
    claim = audit.claims[0]
    if not (claim.caps_a_rate and claim.threat and claim.limit is not None) or claim.figure is None:
        return claim.detail
    relation = {
        "passed": "is within",
        "failed": "is above",
        "inconclusive": "isn't shown to be within",
    }
    story = _story(audit, claim.threat, claim.release or "", figure_of(claim))
    return f"{story} That {relation[claim.status]} the limit of {100 * claim.limit:g}%."


def _story_of(audit: Audit, case: WorstCase) -> str:
    rate = _rate(case.release.asr, case.is_bound)
    return _story(audit, case.threat, case.result.name_of(case.release), rate)


def _story(audit: Audit, threat: Threat, release: str, rate: str) -> str:
    has = release_names(tuple(model.path for model in audit.models))[-1 if threat.is_direct else 0]
    victim = "it" if has == release else release
    has = has if has == release else f"only {has}"
    if threat.knowledge.is_informed:
        has += " and images like yours"
    feat = wording.feat(threat, victim, rate.replace("≥", "at least "))
    how = " ".join(filter(None, [threat.constraint.means, threat.channel.title]))
    return f"An attacker who has {has} could {feat}, by adding {how}."


def _rate(rate: float | None, is_bound: bool) -> str:
    return f"≥{percent(rate)}" if is_bound and rate not in (None, 1) else percent(rate)


def _headline(audit: Audit) -> WorstCase | None:
    """The case of the worst claim that has one."""
    kinds = [claim.threat.kind for claim in audit.claims if claim.threat]
    cases = {case.threat.kind: case for case in audit.worst_cases}
    return next((cases[kind] for kind in [*kinds, *cases] if kind in cases), None)


def findings(audit: Audit) -> list[Block]:
    """What there is to say beside the claims."""
    lines, case = [_breaking(search) for search in audit.searches], _headline(audit)
    if case:
        release, name = case.release, case.result.name_of(case.release)
        lines.append(
            f"Under the strongest attack, the accuracy of {name} goes from "
            f"{percent(release.clean_accuracy)} to {percent(release.attacked_accuracy)}."
        )
        if case.threat.goal.counts_clean_hits:
            lines[-1] += (
                f" {release.needed_no_attack:,} of {release.images:,} images needed no attack."
            )
    for other in audit.worst_cases if len(audit.models) > 1 else ():
        if other is not case and not other.claims:
            lines.append(f"Not limited: {_story_of(audit, other)}")
    if audit.claims and audit.uncovered and audit.covered:
        lines.append(f"It covered {listing(audit.covered)}, but not {listing(audit.uncovered)}.")
    if overrides(audit.gate):
        lines.append(f"Sanity checks were overridden by {', '.join(overrides(audit.gate))}.")
    return [*map(Paragraph, dict.fromkeys(lines))]


def _breaking(search: BreakingBudget) -> str:
    mark = "50%" if search.limit is None else f"{100 * search.limit:g}%"
    subject = f"the {search.attacker} attack beyond {mark}"
    if search.eps is None and search.is_whole:
        return f"Breaking budget: none up to ε {LARGEST_SEARCHED} takes {subject}."
    if search.eps is None:
        return f"Breaking budget: no ε that was tried takes {subject}, but the search wasn't whole."
    cut = "" if search.is_whole else " A smaller one may do."
    return f"Breaking budget: ε {search.eps} takes {subject}.{cut}"


def details(audit: Audit, command: str, earlier: Sequence[tuple[str, Check]] = ()) -> list[Block]:
    """`earlier` are figures to chart beside the audit's own."""
    blocks: list[Block] = []
    rates = [c for c in worst_of_each(audit.claims) if c.figure is not None and not c.is_change]
    if rates:
        bars = [*earlier, *((claim.subject or "", claim) for claim in rates[:MOST_BARS])]
        blocks.append(Chart(lambda: charts().against_limits(bars), "Each figure beside its limit"))
    case = _headline(audit)
    if case:
        blocks += photo_blocks(case.result, case.result.models.index(case.release))
        blocks += _damage(case)
        blocks += [Heading("Every goal"), _goals(audit)] if audit.claims else []
        blocks += _by_release(audit)
    for search in audit.searches:
        points = [(result.eps, rate) for rate, result in search.points]
        photos = [
            [Photo(result.pictures.samples[0].perturbed, f"ε {result.eps}: {rate:.1%}")]
            for rate, result in search.points
            if result.pictures
        ]
        draw = partial(charts().over_budgets, points, search.limit)
        blocks += [
            Heading(_breaking(search)),
            Chart(draw, "The highest rate at each budget"),
            Photos(photos),
        ]
    if case:
        blocks += [Heading("What wasn't tested"), _untested(audit)]
    blocks += [Paragraph(text, "warning") for text in warnings(audit)]
    return [*blocks, Heading("Provenance"), _provenance(audit, command)]


def _damage(case: WorstCase) -> list[Block]:
    name, blocks = case.result.name_of(case.release), list[Block]()
    if case.status != "passed":
        rows = [
            (
                short_name(each.true_class),
                f"{each.images:,} of {each.out_of:,}",
                short_name(each.answer),
            )
            for each in case.release.confusions
        ]
        blocks.append(Table(("True class", "Images", f"{name} answers under attack"), rows))
    if case.through_jpeg is not None:
        text = f"Saved as JPEG at quality 75, that attack reaches {case.through_jpeg:.0%} on {name}"
        blocks.append(Paragraph(f"{text}, without adapting to it."))
    return blocks


def _by_release(audit: Audit) -> list[Block]:
    """Only where the inherited attack is what was asked about."""
    limits = [
        c.limit
        for case in audit.worst_cases
        if not case.threat.is_direct
        for c in case.claims
        if c.caps_a_rate
    ]
    rates = {
        wording.title(r): r.support.highest_asr for r in audit.results[:MOST_LINES] if r.support
    }
    if not (rates and audit.models[1:]) or (audit.claims and not limits):
        return []
    names = [PurePath(model.path).stem for model in audit.models]
    draw = partial(charts().goals_by_release, rates, names, next(iter(limits), None))
    return [Chart(draw, "Each goal's rate, by release")]


def _goals(audit: Audit) -> Table:
    by_goal: dict[object, dict[bool, Result]] = {}
    for result in (*audit.results, *audit.direct):
        by_goal.setdefault(result.threat.having("first"), {})[result.threat.is_direct] = result
    rows = []
    for results in by_goal.values():
        inherited, direct = results.get(False), results.get(True)
        either, carried = next(iter(results.values())), ["–"] * 3
        if inherited and inherited.support and audit.models[1:]:
            highest = inherited.support.highest_asr
            carried = [
                _rate(rate, inherited.lower_bound)
                for rate in (max(highest[1:]), highest[-1], inherited.sasr)
            ]
        direct_rate = _rate(direct.sasr, direct.lower_bound) if direct else "–"
        rows.append(
            (
                wording.title(either),
                *carried,
                direct_rate,
                percent(either.models[-1].controls.noise),
            )
        )
    columns = "Goal", "Worst later", "Newest", "SASR", "Direct", "Noise"
    legend = (
        "The first three rates are for an attacker who has only the first release: on the worst "
        "later release, on the newest, and on average over all. “Direct” is for one who has the "
        "newest. “Noise” needs no attacker. ≥ marks a rate that more attacks may raise."
    )
    if audit.claims:
        legend += " Only the figures in the claims are judged."
    return Table(columns, rows, legend)


def _untested(audit: Audit) -> Table:
    threats = [result.threat for result in (*audit.results, *audit.direct)]
    goals, constraint = {threat.goal for threat in threats}, threats[0].constraint
    rows = [
        (kind.wish.capitalize(), kind.flag)
        for kind in GOALS
        if not any(isinstance(goal, kind) for goal in goals)
    ]
    targets = sum(goal.has_target for goal in goals)
    if 0 < targets < audit.models[-1].classes:
        left_out = audit.models[-1].classes - targets
        rows.append((f"{left_out:,} of the newest release's classes as targets", "--target NAME"))
    direct = [case for case in audit.worst_cases if case.threat.is_direct]
    if not any(case.claims or not case.is_bound for case in direct):
        rows.append(
            ("The full attack on the newest release", flag_of(threats[0].goal.direct_limit))
        )
    rows += [row for kind, row in _CONSTRAINTS.items() if kind != constraint.kind]
    if constraint.has_budget and not audit.searches:
        rows.append(("Other budgets", "--eps search"))
    if not threats[0].channel.steps:
        rows.append(("Your upload path", "--upload resize=256,jpeg=75"))
    if any(threat.needs_public_images and not threat.knowledge.is_informed for threat in threats):
        rows.append(("An attacker with images like yours", "--informed SOURCE"))
    if audit.models[2:] and not audit.settings["audit"]["leaked"]:
        rows.append(("A later release leaking", "--leaked MODEL"))
    return Table(("Not tested", "Tested by"), rows)


def warnings(audit: Audit) -> list[str]:
    """Each once, with the goals that it holds for. Those that block a claim are said there."""
    results = [
        result for result in (*audit.results, *audit.direct) if result.verdict or not audit.claims
    ]
    said, affected = " ".join(check.detail for check in audit.blockers), dict[str, list[Result]]()
    for result in results:
        for warning in result.warnings:
            if warning not in said:
                affected.setdefault(warning, []).append(result)
    lines = []
    for warning, own in affected.items():
        # A doubt about one goal's low rate no longer matters once that goal has failed.
        in_doubt = [
            wording.title(r) for r in own if not (r.verdict and r.verdict.status == "failed")
        ]
        if len(own) == len(results):
            lines.append(warning)
        elif in_doubt:
            lines.append(f"{'; '.join(dict.fromkeys(in_doubt))}: {warning}")
    return lines


def _provenance(audit: Audit, command: str) -> Facts:
    rows, results = wording.release_facts(audit.models), (*audit.results, *audit.direct)
    if results:
        first, counts = results[0], sorted({result.images for result in results})
        scored = " to ".join(dict.fromkeys(f"{count:,}" for count in (counts[0], counts[-1])))
        pools = (
            f"{r.facts.pood.source}: {r.facts.pood.images:,}"
            for r in results
            if r.threat.constraint.is_universal
        )
        names = (name for r in results if r.support for name in r.support.attacks)
        attacks = "; ".join(dict.fromkeys(names))
        techniques = {key: name for r in results for key, name in r.threat.techniques.items()}
        rows += [
            (
                "Test images",
                f"{first.dataset}: {scored} a goal, seed {first.seed}, "
                f"SHA-256 {first.images_sha256}",
            ),
            ("Attacker's images", "; ".join(dict.fromkeys(pools)) or "the test images"),
            ("Attacks", attacks),
            ("Encoder", audit.settings["attack"]["clip"] if "encoder" in attacks else "none"),
            ("Covered", listing(audit.covered, len(audit.covered)) or "no goal"),
            ("MITRE ATLAS", "; ".join(f"{key} {name}" for key, name in techniques.items())),
            ("Versions", ", ".join(f"{name} {number}" for name, number in first.versions.items())),
        ]
    rows += [("Settings in force", command)] if command else []
    return Facts([*rows, ("Overrides", ", ".join(overrides(audit.gate)) or "none")])


def defenses_report(audits: Mapping[str, Audit], command: str = "") -> Report:
    figures = {name: _defense_figures(audit) for name, audit in audits.items()}
    rows = [
        (
            name,
            *(percent(None if math.isnan(rate) else rate) for rate in figures[name]),
            audit.status or "no gate",
        )
        for name, audit in audits.items()
    ]
    legend = (
        "Clean accuracy is the newest release's. The rates are those of the worst goal, for an "
        "attacker who has the first release, and for one who has the newest."
    )
    summary: list[Block] = [
        Banner("Defenses compared", "Each attack adapts to the defense.", overall_status(audits)),
        Table(("Defense", "Clean accuracy", "Inherited", "Direct", "Verdict"), rows, legend),
    ]
    checks: list[Check] = []
    for name, audit in audits.items():
        named = [
            c.model_copy(update={"name": f"{name}, {c.name}"})
            for c in (*audit.blockers, *audit.claims)
        ]
        summary += [Reason(named[0])] if audit.status == "inconclusive" else []
        checks += named
    more: list[Block] = [
        Chart(lambda: charts().defenses(figures), "Each defense's accuracy against its worst rate")
    ]
    for name, audit in audits.items():
        more += [Heading(name), Paragraph(opening(audit))]
        more += [Paragraph(text, "warning") for text in warnings(audit)]
    more += [Heading("Provenance"), _provenance(next(iter(audits.values())), command)]
    return Report("defenses compared", summary, more, checks)


def _defense_figures(audit: Audit) -> tuple[float, float, float]:
    """Clean accuracy, and the worst inherited and direct rates. NaN where none was measured."""
    results = *audit.results, *audit.direct
    newest = (
        max(results, key=lambda result: result.images).models[-1] if results else audit.models[-1]
    )
    inherited, direct = (
        max(
            (case.release.asr for case in audit.worst_cases if case.threat.is_direct == is_direct),
            default=math.nan,
        )
        for is_direct in (False, True)
    )
    return math.nan if newest.clean_accuracy is None else newest.clean_accuracy, inherited, direct
