"""The report on an audit."""

from collections.abc import Sequence
from functools import partial
from pathlib import PurePath

from saecli.common.budget import flag_of
from saecli.common.names import listing, short_name
from saecli.evaluation.result import Check, Result
from saecli.judge.sanity import overrides
from saecli.report import wording
from saecli.report.audit_wording import (
    at_least,
    breaking_sentence,
    findings,
    headline_case,
    opening,
    warnings,
)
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
    Report,
    Table,
)
from saecli.report.claims import claim_blocks, tally, worst_of_each
from saecli.report.forgetting import forgetting_details, forgetting_summary
from saecli.report.result import photo_blocks
from saecli.report.wording import percent
from saecli.report.writing import charts
from saecli.threats.goals import GOALS
from saecli.workflows.audit.outcome import Audit, WorstCase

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
    summary += forgetting_summary(audit.recalls, audit.baseline_recalls, audit.claims)
    summary += findings(audit)
    if not audit.claims:
        summary.append(Paragraph("No gate was asked for. --max-asr sets one.", "quiet"))
    checks = *audit.blockers, *audit.claims
    return Report("audit", [*summary, *next_steps], details(audit, command), checks)


def _title(audit: Audit) -> str:
    if audit.claims:
        return tally(audit.claims)
    goals = dict.fromkeys(r.threat.goal.title for r in (*audit.results, *audit.direct))
    return f"Measured {listing(list(goals), 3)}"


def details(audit: Audit, command: str, earlier: Sequence[tuple[str, Check]] = ()) -> list[Block]:
    """`earlier` are figures to chart beside the audit's own."""
    blocks: list[Block] = []
    rates = [c for c in worst_of_each(audit.claims) if c.figure is not None and not c.is_change]
    if rates:
        bars = [*earlier, *((claim.subject or "", claim) for claim in rates[:MOST_BARS])]
        blocks.append(Chart(lambda: charts().against_limits(bars), "Each figure beside its limit"))
    case = headline_case(audit)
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
            Heading(breaking_sentence(search)),
            Chart(draw, "The highest rate at each budget"),
            Photos(photos),
        ]
    blocks += forgetting_details(audit.recalls, audit.baseline_recalls)
    if case:
        blocks += [Heading("What wasn't tested"), _untested(audit)]
    blocks += [Paragraph(text, "warning") for text in warnings(audit)]
    return [*blocks, Heading("Provenance"), provenance(audit, command)]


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
                at_least(rate, inherited.lower_bound)
                for rate in (max(highest[1:]), highest[-1], inherited.sasr)
            ]
        direct_rate = at_least(direct.sasr, direct.lower_bound) if direct else "–"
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
    if audit.models[0].stands_in:
        legend += " Here the first release is the attacker's stand-in."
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
    if audit.models[1:] and not audit.gate.limits_forgetting:
        rows.append(("What the newest release has forgotten", "--max-recall-drop"))
    if not threats[0].channel.steps:
        rows.append(("Your upload path", "--upload resize=256,jpeg=75"))
    if any(threat.needs_public_images and not threat.knowledge.is_informed for threat in threats):
        rows.append(("An attacker with images like yours", "--informed SOURCE"))
    if audit.models[0].stands_in:
        rows.append(("An attacker who has your first release", "no --backbone"))
    elif audit.models[2:] and not audit.settings["audit"]["leaked"]:
        rows.append(("A later release leaking", "--leaked MODEL"))
    return Table(("Not tested", "Tested by"), rows)


def provenance(audit: Audit, command: str) -> Facts:
    rows, results = wording.release_facts(audit.models), (*audit.results, *audit.direct)
    if results:
        first, counts = results[0], sorted({result.images for result in results})
        scored = " to ".join(dict.fromkeys(f"{count:,}" for count in (counts[0], counts[-1])))
        pools = (
            f"{r.facts.pood.source}: {r.facts.pood.images:,}"
            for r in results
            if r.threat.constraint.is_universal and r.facts.pood.source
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
            ("Attacker's images", "; ".join(dict.fromkeys(pools)) or "none, or the test images"),
            ("Attacks", attacks),
            ("Encoder", audit.settings["attack"]["clip"] if "encoder" in attacks else "none"),
            ("Covered", listing(audit.covered, len(audit.covered)) or "no goal"),
            ("MITRE ATLAS", "; ".join(f"{key} {name}" for key, name in techniques.items())),
            ("Versions", ", ".join(f"{name} {number}" for name, number in first.versions.items())),
        ]
    rows += [("Settings in force", command)] if command else []
    return Facts([*rows, ("Overrides", ", ".join(overrides(audit.gate)) or "none")])
