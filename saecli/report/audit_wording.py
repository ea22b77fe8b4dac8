"""An audit in words, for readers who didn't run it."""

import math
from collections import defaultdict
from typing import NamedTuple

from saecli.data.names import listing
from saecli.evaluation.gate import severity
from saecli.evaluation.result import Check, Result
from saecli.evaluation.sanity import SANITY_CHECKS
from saecli.report import wording
from saecli.workflows.audit.outcome import Audit, Breaking, Question
from saecli.workflows.audit.settings import LARGEST_SEARCHED
from saecli.workflows.retrain.outcome import Hardened


class Gap(NamedTuple):
    what: str
    flag: str


def title(audit: Audit) -> str:
    everything = (*audit.results, *audit.direct)
    if not (attacked := {result.threat.goal for result in everything}):
        return "Inconclusive, before any attack"
    targets = sum(goal.kind == "target" for goal in attacked)
    noun = "target" if targets == len(attacked) else "goal"
    scope = f"{len(attacked)} {noun}{'s' * (len(attacked) > 1)}"
    if 0 < targets < audit.classes:
        scope += f" ({audit.classes - targets} more not attacked)"
    if audit.status is None:
        return f"Measured {scope}"
    if not (audit.gate.judges_attack or audit.direct_gate.is_set):
        return f"{audit.status.capitalize()} on clean accuracy alone, with no limit on {scope}"
    alike = {r.threat.goal for r in everything if r.verdict and r.verdict.status == audit.status}
    if alike:
        return f"{audit.status.capitalize()} for {len(alike)} of {scope}"
    if audit.blockers:
        return (
            f"Inconclusive: passed for {len(audit.covered)} of {audit.classes} targets, and stopped"
        )
    return f"{audit.status.capitalize()} against the baseline, for {scope}"


def hardening_title(hardened: Hardened) -> str:
    if hardened.status == "passed":
        return f"Passed: {hardened.path.name} meets the limits"
    if hardened.after.status == "passed":
        return f"Failed: {hardened.path.name} meets the limits, but loses too much accuracy"
    shown = "doesn't meet" if hardened.after.status == "failed" else "isn't shown to meet"
    smaller = f", but meets them at ε {hardened.largest_eps}" if hardened.largest_eps else ""
    return f"{hardened.status.capitalize()}: {hardened.path.name} {shown} the limits{smaller}"


def headline(audit: Audit) -> Question:
    """The first of those with the worst verdict."""
    return max(audit.questions, key=lambda q: severity(q.status) if q.status else -1)


def opening(audit: Audit) -> str:
    if not audit.questions:
        return "Nothing was attacked, because the models or their data failed a first check."
    return answer(headline(audit))


def answer(question: Question) -> str:
    """What an attacker could do to which release, how often, and whether that is allowed."""
    result, threat = question.worst, question.threat
    first, victim = result.name_of(result.models[0]), result.name_of(question.release)
    has = f"only {first}" if result.models[1:] else first
    has += " and images like yours" * threat.knowledge.is_informed
    rate = question.release.asr
    is_bound = result.lower_bound and rate < 1
    share = f"at least {math.floor(round(100 * rate, 6))}%" if is_bound else f"{rate:.0%}"
    feat = wording.feat(threat, victim if result.models[1:] else "it", share)
    how = " ".join(filter(None, [threat.constraint.means, threat.channel.title]))
    return f"An attacker who has {has} could {feat}, by adding {how}; {_against_limit(question)}."


def _against_limit(question: Question) -> str:
    subject, limit = "that", question.gate.max_asr
    if limit is None:
        subject = f"its mean over the releases, {question.worst.sasr:.0%},"
        limit = question.gate.max_sasr
    if limit is None:
        return "no limit was set on that"
    checks = question.worst.verdict.checks if question.worst.verdict else ()
    is_above = next(check.status for check in checks if check.name.startswith("max-")) == "failed"
    relation = "is within" if question.status == "passed" else "isn't shown to be within"
    return f"{subject} {'is above' if is_above else relation} the limit of {100 * limit:g}%"


def findings(audit: Audit) -> list[str]:
    """What there is to say beside the questions' rates."""
    lines = [breaking(search) for search in audit.searches]
    if audit.questions and (rate := (question := headline(audit)).through_jpeg) is not None:
        lines.append(
            f"Saved as JPEG at quality 75, the attack {question.threat.constraint.title} still "
            f"reaches {rate:.0%} on {question.worst.name_of(question.release)}, without adapting."
        )
    for question in audit.questions:
        if question.status == "passed":
            classes = [name for result in question.peaks for name in result.threat.goal.classes]
            asked = f"--{question.threat.limit_name} {question.threat.constraint.title}"
            lines.append(f"The pass on {asked} covers {listing(classes, 30)}.")
    return list(dict.fromkeys(lines))


def breaking(search: Breaking) -> str:
    mark = "50%" if search.limit is None else f"the limit of {100 * search.limit:g}%"
    subject = f"the {search.attacker} attacker's {search.threat.goal.rate.replace('Ev', 'ev')}"
    if search.eps is None:
        return f"Breaking budget: none up to ε {LARGEST_SEARCHED} takes {subject} beyond {mark}."
    cut = "" if search.is_whole else " Time ran out, so a smaller one may do."
    return f"Breaking budget: ε {search.eps} takes {subject} beyond {mark}.{cut}"


def checks(audit: Audit) -> list[Check]:
    """Each question's worst case's, and the whole audit's."""
    results = [question.worst for question in audit.questions]
    has_several = len({result.threat.constraint for result in results}) > 1
    of_questions = (
        check.model_copy(update={"name": check.name + f" at ε {result.eps}" * has_several})
        for result in results
        for check in named_checks(result)
    )
    return [*dict.fromkeys(of_questions), *audit.baseline, *audit.blockers]


def named_checks(result: Result) -> list[Check]:
    """By the flags that set their limits."""
    threat, checks = result.threat, result.verdict.checks if result.verdict else ()
    if not threat.is_direct:
        return list(checks)
    names = (threat.limit_name if c.name.startswith("max-") else f"direct {c.name}" for c in checks)
    return [
        check.model_copy(update={"name": name}) for check, name in zip(checks, names, strict=True)
    ]


def warnings(audit: Audit) -> list[str]:
    """Each once, with the cases that it holds for. A verdict that is shown says its own."""
    results, cases = audit.results or audit.direct, defaultdict(list)
    said = " ".join(check.detail for check in checks(audit))
    for result in results:
        for warning in (text for text in result.warnings if text not in said):
            cases[warning].append(result)
    lines = []
    for warning, affected in cases.items():
        # A doubt about one goal's low rate no longer matters once that goal has failed.
        in_doubt = [r for r in affected if not (r.verdict and r.verdict.status == "failed")]
        if len(affected) == len(results):
            lines.append(warning)
        elif in_doubt:
            lines.append(f"{'; '.join(map(wording.title, in_doubt))}: {warning}")
    return lines


def untested(audit: Audit) -> list[Gap]:
    if not (threats := [result.threat for result in (*audit.results, *audit.direct)]):
        return []
    kinds = {kind for threat in threats for kind in (threat.goal.kind, threat.constraint.kind)}
    targets = {threat.goal for threat in threats if threat.goal.kind == "target"}
    left_out, leaked = audit.models[-1].classes - len(targets), audit.settings["audit"]["leaked"]
    gaps = {
        Gap("Forbidden images slipping past", "--protect CLASS"): "evasion" not in kinds,
        Gap(f"{left_out:,} of the newest release's classes as targets", "--target NAME"): left_out,
        Gap(
            "The full attack on the newest release itself",
            f"--max-direct-{threats[0].goal.limit} RATE",
        ): not any(q.status or not q.lower_bound for q in audit.questions if q.threat.is_direct),
        Gap("One pattern for all images", "no --patch or --per-image"): "universal" not in kinds,
        Gap("A pattern made for each image", "--per-image"): "per-image" not in kinds,
        Gap("A sticker", "--patch 5%"): "patch" not in kinds,
        Gap("Smaller budgets", "--eps search"): not audit.searches and "patch" not in kinds,
        Gap("Your upload path", "--upload resize=256,jpeg=75"): not threats[0].channel.steps,
        Gap("An attacker with images like yours", "--informed SOURCE"): (
            targets
            and "per-image" not in kinds
            and not any(t.knowledge.is_informed for t in threats)
        ),
        Gap("A later release leaking", "--leaked MODEL"): audit.models[2:] and not leaked,
    }
    return [gap for gap, is_open in gaps.items() if is_open]


def overrides(audit: Audit) -> list[str]:
    return list(
        dict.fromkeys(check.flag for check in SANITY_CHECKS if check.is_accepted(audit.gate))
    )


def provenance(audit: Audit, command: str) -> list[tuple[str, str]]:
    rows = []
    for number, model in enumerate(audit.models, 1):
        fed = f"{model.preprocessing} {model.geometry}".strip()
        head = f", {model.problem_type} at {model.threshold:g}" if model.threshold else ""
        defense = f", behind {model.defense}" * bool(model.defense)
        rows.append(
            (f"Release {number}", f"{model.path}, {fed}{head}{defense}, SHA-256 {model.sha256}")
        )
    for result in (results := (*audit.results, *audit.direct))[:1]:
        counts = sorted({measured.images for measured in results})
        scored = " to ".join(dict.fromkeys(f"{count:,}" for count in (counts[0], counts[-1])))
        pools = (
            f"{measured.facts.pood.source}: {measured.facts.pood.images:,}" for measured in results
        )
        attacks = (
            name for measured in results if measured.support for name in measured.support.attacks
        )
        techniques = {k: v for q in audit.questions for k, v in q.threat.techniques.items()}
        rows += [
            (
                "Test images",
                f"{result.dataset}: {scored} a goal, seed {result.seed}, SHA-256 "
                f"{result.images_sha256}",
            ),
            ("Attacker's images", "; ".join(dict.fromkeys(pools))),
            ("Attacks", "; ".join(dict.fromkeys(attacks))),
            ("Encoder", audit.encoder),
            ("MITRE ATLAS", "; ".join(f"{key} {name}" for key, name in techniques.items())),
            (
                "Versions",
                ", ".join(f"{name} {version}" for name, version in result.versions.items()),
            ),
        ]
    if audit.uncovered:
        rows.append(("Covered", listing(audit.covered, len(audit.covered)) or "no target"))
    rows += [("Settings in force", command)] * bool(command)
    return [*rows, ("Overrides", ", ".join(overrides(audit)) or "none")]
