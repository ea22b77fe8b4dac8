"""What an audit found, in sentences."""

from saecli.common.names import listing
from saecli.evaluation.result import Result, release_names
from saecli.judge.sanity import overrides
from saecli.report import wording
from saecli.report.blocks import Block, Paragraph
from saecli.report.claims import figure_of
from saecli.report.wording import percent
from saecli.threats.threat import Threat
from saecli.workflows.audit.outcome import Audit, BreakingBudget, WorstCase
from saecli.workflows.audit.settings import LARGEST_SEARCHED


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
    rate = at_least(case.release.asr, case.is_bound)
    return _story(audit, case.threat, case.result.name_of(case.release), rate)


def _story(audit: Audit, threat: Threat, release: str, rate: str) -> str:
    has = release_names(tuple(model.path for model in audit.models))[-1 if threat.is_direct else 0]
    victim = "it" if has == release else release
    has = has if has == release else f"only {has}"
    if audit.models[0].stands_in and not threat.is_direct:
        has = f"no release, but {audit.models[0].stands_in},"
    elif threat.knowledge.is_informed:
        has += " and images like yours"
    feat = threat.goal.feat(victim, rate.replace("≥", "at least "))
    how = " ".join(filter(None, [threat.constraint.means, threat.channel.title]))
    return f"An attacker who has {has} could {feat}, by adding {how}."


def at_least(rate: float | None, is_bound: bool) -> str:
    return f"≥{percent(rate)}" if is_bound and rate not in (None, 1) else percent(rate)


def headline_case(audit: Audit) -> WorstCase | None:
    """The case of the worst claim that has one."""
    kinds = [claim.threat.kind for claim in audit.claims if claim.threat]
    cases = {case.threat.kind: case for case in audit.worst_cases}
    return next((cases[kind] for kind in [*kinds, *cases] if kind in cases), None)


def findings(audit: Audit) -> list[Block]:
    """What there is to say beside the claims."""
    lines, case = [breaking_sentence(search) for search in audit.searches], headline_case(audit)
    if case:
        release, name = case.release, case.result.name_of(case.release)
        lines.append(
            f"On the scored images, the strongest attack takes the accuracy of {name} from "
            f"{percent(release.clean_accuracy)} to {percent(release.attacked_accuracy)}."
        )
        if case.threat.goal.counts_clean_hits:
            lines[-1] += (
                f" {release.needed_no_attack:,} of {release.images:,} images needed no attack."
            )
    for other in audit.worst_cases if len(audit.models) > 1 else ():
        if other is not case and not other.claims:
            lines.append(f"For information, with no limit set: {_story_of(audit, other)}")
    if audit.claims and audit.uncovered and audit.covered:
        covered, uncovered = listing(audit.covered), listing(audit.uncovered)
        lines.append(f"The attacks finished for {covered}, but not for {uncovered}.")
    if overrides(audit.gate):
        lines.append(f"Sanity checks were overridden by {', '.join(overrides(audit.gate))}.")
    return [*map(Paragraph, dict.fromkeys(lines))]


def breaking_sentence(search: BreakingBudget) -> str:
    mark = "50%" if search.limit is None else f"{100 * search.limit:g}%"
    subject = f"the {search.attacker} attack beyond {mark}"
    if search.points[0][1].models[-1].problem_type == "multi-label":
        subject += " on a multi-label head"
    if search.eps is None and search.is_whole:
        return f"Breaking budget: none up to ε {LARGEST_SEARCHED} takes {subject}."
    if search.eps is None:
        return f"Breaking budget: no ε that was tried takes {subject}, but the search wasn't whole."
    cut = "" if search.is_whole else " A smaller one may do."
    return f"Breaking budget: ε {search.eps} takes {subject}.{cut}"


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
