"""Every claim begins unproved. Only evidence for that very claim makes it hold or fail."""

from collections.abc import Sequence
from typing import NamedTuple

from saecli.common.budget import flag_of
from saecli.evaluation.result import Check, Result, Verdict, severity, worst
from saecli.judge.claims import Claim
from saecli.judge.findings import Effect, Finding
from saecli.judge.gate import Gate
from saecli.judge.sanity import findings

NOT_MEASURED = "It wasn't measured."


class Evidence(NamedTuple):
    """For one threat, or for the clean images."""

    results: Sequence[Result] = ()  # of the strongest δs. The first is checked for sanity
    gap: str | None = NOT_MEASURED  # the work that is missing, or None once all of it is done


def judged(
    evidence: Evidence, claims: Sequence[Claim], gate: Gate, more: Sequence[Finding] = ()
) -> Result:
    """The first result, with its warnings and, if there are claims, a verdict on them."""
    result = evidence.results[0]
    found = [*findings(result, claims, gate), *more]
    warnings = tuple(dict.fromkeys([*result.warnings, *(finding.text for finding in found)]))
    if not claims:
        return result.model_copy(update={"warnings": warnings, "verdict": None})
    checks = [judge(claim, evidence, found) for claim in claims]
    doubts = [finding for finding in found if any(map(finding.blocks, claims))]
    verdict = Verdict(
        status=worst(check.status for check in checks),
        checks=(*(doubt.as_check() for doubt in doubts), *checks),
        notes=tuple(finding.note for finding in found if finding not in doubts),
    )
    return result.model_copy(update={"warnings": warnings, "verdict": verdict})


def judge(claim: Claim, evidence: Evidence, found: Sequence[Finding] = ()) -> Check:
    unproved = Check(
        name=claim.setting.replace("_", "-"),
        status="inconclusive",
        detail=f"{claim.subject} is unproved. {claim.obstacle or evidence.gap}",
        subject=claim.subject,
        threat=claim.threat,
        release=claim.release_name,
        limit=claim.limit if claim.states_limit else None,
        is_floor=claim.is_floor,
        is_change=claim.is_change,
    )
    if claim.obstacle or not evidence.results:
        return unproved
    result = max(evidence.results, key=lambda each: _harm(claim, each))
    status, sentences = claim.status(result), [claim.describe(result)]
    doubts = [finding for finding in found if finding.blocks(claim)]
    if any(doubt.effect == Effect.VOIDS for doubt in doubts):
        status = "inconclusive"
        sentences.append("A sanity check puts that figure in doubt.")
    elif status != "failed" and evidence.gap:
        status = "inconclusive"
        sentences.append(evidence.gap)
    elif status == "passed" and doubts:
        status = "inconclusive"
        sentences.append(f"A sanity check ({doubts[0].name}) keeps that from counting.")
    value, interval = claim.figure(result) or (None, None)
    is_bound = result.lower_bound and claim.threat is not None
    measured: dict[str, object] = {"figure": value, "interval": interval, "is_bound": is_bound}
    if status == "passed":
        waivers = {flag_of(finding.accepted_by) for finding in found if finding.concerns(claim)}
        measured["rests_on"] = tuple(sorted(waivers))
    return unproved.model_copy(update={"status": status, "detail": " ".join(sentences)} | measured)


def _harm(claim: Claim, result: Result) -> tuple[int, float]:
    figure = claim.figure(result)
    value = figure.value if figure else 0
    return severity(claim.status(result)), -value if claim.is_floor else value
