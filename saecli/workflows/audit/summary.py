"""From an audit's evidence to its outcome. Every claim is judged here, whatever was measured."""

from collections.abc import Sequence
from dataclasses import replace

from saecli.evaluation.bench import Bench
from saecli.evaluation.forgetting import measure_recalls
from saecli.evaluation.releases import Releases
from saecli.evaluation.result import Check, Result, Support, severity, worst, worst_first
from saecli.judge.claims import Claim
from saecli.judge.findings import Finding
from saecli.judge.forgetting import baseline_recalls
from saecli.judge.verdicts import NOT_MEASURED, Evidence, judge, judged
from saecli.threats.goals import Goal
from saecli.threats.threat import Threat
from saecli.workflows.audit.agenda import Agenda
from saecli.workflows.audit.comparison import Comparison
from saecli.workflows.audit.evidence import Case, Row, ThreatEvidence
from saecli.workflows.audit.outcome import Audit, BreakingBudget, WorstCase
from saecli.workflows.audit.run import Run, has_strong_attack
from saecli.workflows.audit.stopping import progress_of

ALREADY_FAILED = "Its attacks stopped, since another claim for that goal had failed."


def gap_in(evidence: ThreatEvidence) -> str | None:
    """What is missing for a pass."""
    if evidence.obstacle:
        return evidence.obstacle
    if not evidence.is_finished:
        return evidence.cut_short
    return ALREADY_FAILED if any(attack.goes_on for attack in progress_of(evidence)) else None


def conclusion(
    run: Run, threat: Threat, claims: Sequence[Claim], more: Sequence[Finding] = ()
) -> Result:
    """The δ that lasts best, with the verdict that all of the threat's strongest δs give."""
    evidence = run.evidence(threat)
    rows = sorted(evidence.standing(), key=lambda row: _strength(evidence, row), reverse=True)
    gap = gap_in(evidence)
    facts = {"threat": threat, "lower_bound": gap is not None, "support": _support(evidence)}
    results = [row.result.model_copy(update=facts) for row in rows]
    results[0] = results[0].model_copy(update=_about_gradients(evidence, results[0]))
    return judged(Evidence(results, gap), claims, run.gate, more)


def _about_gradients(evidence: ThreatEvidence, strongest: Result) -> dict[str, object]:
    """What spoils any of the threat's own attacks may hide a stronger δ, whichever δ leads."""
    own = [row.result for row in evidence.own()]
    widest = max(own, key=lambda result: result.images, default=strongest)
    is_confirmed = all(result.facts.is_confirmed for result in own)
    return {
        "attack": strongest.attack | {"is_confirmed": is_confirmed},
        "has_gradients": widest.has_gradients,
        "broken_by": widest.broken_by,
    }


def with_recalls(
    audit: Audit, bench: Bench, goal: Goal, first: int, comparison: Comparison | None
) -> Audit:
    """Of the releases from the number `first` on."""
    numbers = range(first, len(bench.releases))
    recalls = measure_recalls(bench, bench.gallery_of_every_class(goal), numbers)
    stored = comparison and comparison.stored
    earlier = baseline_recalls(stored.recalls, stored.newest, recalls) if stored else None
    return replace(audit, recalls=recalls, baseline_recalls=earlier)


def unattacked(
    blank: Audit, threats: list[Threat], claims: list[Claim], clean: Result, blockers: list[Finding]
) -> Audit:
    cause = "a sanity check objects" if blockers else "a claim on clean images has failed"
    nothing = Evidence(gap=f"Nothing was attacked, because {cause}.")
    of_clean = Evidence([clean], None)
    checks = [judge(claim, nothing if claim.threat else of_clean, blockers) for claim in claims]
    return replace(
        blank,
        claims=worst_first(checks),
        blockers=tuple(finding.as_check() for finding in blockers),
        uncovered=tuple(dict.fromkeys(threat.goal.name for threat in threats)),
    )


def summarise(
    blank: Audit,
    agenda: Agenda,
    claims: list[Claim],
    clean: Result,
    note: str | None,
    more: Sequence[Finding],
) -> Audit:
    run, doubts = agenda.run, [finding.as_check() for finding in more]
    checks: dict[Claim, Check] = {}
    for claim in claims:  # as it stands until an attack's evidence arrives
        evidence = Evidence() if claim.threat else Evidence([clean], None)
        if claim.threat and not claim.obstacle:
            evidence = Evidence(gap=gap_in(run.evidence(claim.threat)) or NOT_MEASURED)
        checks[claim] = judge(claim, evidence, more)
    results: list[Result] = []
    by_kind: dict[object, list[Threat]] = {}
    for threat in agenda.threats:
        by_kind.setdefault(threat.kind, []).append(threat)
        if not run.evidence(threat).rows:
            continue
        own = [claim for claim in claims if claim.threat == threat and not claim.obstacle]
        result = conclusion(run, threat, own, more).model_copy(update={"note": note})
        results.append(result)
        if result.verdict:
            checks.update(zip(own, [c for c in result.verdict.checks if c.subject], strict=True))
        if result.verdict and result.verdict.status != "failed":
            doubts += [check for check in result.verdict.checks if not check.subject]
    results.sort(key=lambda result: (_severity(result), result.sasr), reverse=True)
    open_goals = {each.threat.goal for each in agenda.needed if not each.is_finished}
    open_goals |= {claim.threat.goal for claim in claims if claim.threat and claim.obstacle}
    goals = dict.fromkeys([*(each.threat.goal for each in agenda.needed), *open_goals])
    cases = [_worst_case(run, threats, list(checks.values())) for threats in by_kind.values()]
    return replace(
        blank,
        claims=worst_first(list(checks.values())),
        blockers=tuple(dict.fromkeys(doubts)),
        results=tuple(result for result in results if not result.threat.is_direct),
        direct=tuple(result for result in results if result.threat.is_direct),
        worst_cases=tuple(filter(None, cases)),
        covered=tuple(goal.name for goal in goals if goal not in open_goals),
        uncovered=tuple(goal.name for goal in goals if goal in open_goals),
    )


def _severity(result: Result) -> int:
    return severity(result.verdict.status) if result.verdict else 0


def _strength(evidence: ThreatEvidence, row: Row) -> tuple[int, float]:
    status = worst(claim.status(row.result) for claim in evidence.claims)
    rate = row.result.sasr if evidence.judged[1:] else evidence.highest(row.result)
    return severity(status), rate


def _support(evidence: ThreatEvidence) -> Support:
    attacks = [attack for attack in progress_of(evidence) if attack.member.usual_steps]
    steps, gain = max(attack.steps for attack in attacks), max(attack.gain for attack in attacks)
    steps_needed = None
    if gap_in(evidence) is None and (gain or not all(a.member.is_trusted for a in attacks)):
        # As far as an audit goes by itself at first, or two more doublings.
        steps_needed = max(4 * steps, *(attack.member.usual_steps for attack in attacks))
    rates: dict[str, float] = {}
    for case, _, result in evidence.on_sample(0):
        name = case.member.name if isinstance(case, Case) else "borrowed"
        rates[name] = max(rates.get(name, 0), evidence.highest(result))
    standing = sorted(evidence.standing(), key=lambda row: _strength(evidence, row), reverse=True)
    by_release = zip(*(row.result.models for row in standing), strict=True)
    newest = [row.result.models[-1] for row in standing if row.sample == standing[0].sample]
    return Support(
        converged=not (gap_in(evidence) or steps_needed),
        is_strong=has_strong_attack(evidence),
        unbounded_asr=evidence.unbounded_rate,
        highest_asr=tuple(max(model.asr for model in models) for models in by_release),
        newest_hits=max(newest, key=lambda model: model.asr).hits,
        attacks=rates,
        steps=steps,
        gain=gain,
        steps_needed=steps_needed,
        silent_share=evidence.silent_share,
    )


def _worst_case(run: Run, threats: list[Threat], checks: list[Check]) -> WorstCase | None:
    candidates = [(threat, row) for threat in threats for row in run.evidence(threat).standing()]
    if not candidates:
        return None
    threat, row = max(candidates, key=lambda pair: run.evidence(pair[0]).harm(pair[1].result))
    evidence = run.evidence(threat)
    result = run.result_of(evidence, row.case, row.sample).model_copy(update={"threat": threat})
    number = max(evidence.judged, key=lambda number: result.models[number].asr)
    return WorstCase(
        result,
        result.models[number],
        tuple(name for each in threats for name in each.goal.classes),
        worst_first([c for c in checks if c.threat in threats and not c.is_change]),
        is_bound=any(gap_in(run.evidence(each)) for each in threats),
        through_jpeg=_through_jpeg(run, threat, row, number),
    )


def _through_jpeg(run: Run, threat: Threat, row: Row, number: int) -> float | None:
    releases = run.releases
    if threat.channel.title or run.clock.left <= 0:
        return None
    settings = releases.settings.model_copy(update={"defense": "jpeg"})
    given = [releases.models[number]], releases.images, releases.size, settings
    behind = Releases(*given, False, releases.device, lambda event: None)
    if not behind.counted(threat.goal, behind.sample, 0).any():
        return None
    behind.practice_rows = releases.practice_rows
    with Bench(behind, run.benches[0].count) as bench:
        return bench.measure(threat, run.tries(run.evidence(threat), row.case)).sasr


def breaking_budgets(agenda: Agenda) -> tuple[BreakingBudget, ...]:
    run, found = agenda.run, []
    for search in agenda.searches:
        points = tuple(
            (search.rate(eps), run.result_of(evidence, row.case, row.sample))
            for eps, (evidence, row) in sorted(search.tried.items())
        )
        threats = [threat for threat in agenda.threats if run.evidence(threat) is search.work[0]]
        for threat in threats if points else ():
            found.append(
                BreakingBudget(threat, search.limit, search.breaking_eps, search.is_whole, points)
            )
    return tuple(found)
