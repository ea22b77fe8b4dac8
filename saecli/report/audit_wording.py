"""An audit in words, for readers who didn't run it."""

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import PurePath

from saecli.data.names import listing, short_name
from saecli.evaluation.gate import worst
from saecli.evaluation.result import Check, Result
from saecli.evaluation.sanity import SANITY_CHECKS
from saecli.report import wording
from saecli.report.wording import percent
from saecli.workflows.audit.outcome import Audit

COLUMNS = (
    *("Target", "ε", "Attacker", "Augmented", "Verdict", "SASR", "95% interval", "Noise"),
    *("On f_1", "Worst later", "Last", "Direct", "Taken over by"),
)
LEGEND = (
    "ASR is the share of images from other classes that a model takes for the target, and SASR its "
    "mean over the models. An inherited attacker has only f_1, the first release, and an informed "
    "one also has images like the task's. “Direct” is the ASR on the last release for an attacker "
    "who has that release itself. “Noise” is the SASR of random noise. “On f_1”, “Worst later” and "
    "“Last” are the highest of all the attacks on that target."
)
DEFENSE_COLUMNS = (
    "Defense",
    "Clean accuracy",
    "Worst inherited ASR",
    "Worst direct ASR",
    "Verdict",
)
DEFENSE_LEGEND = (
    "Each attack adapts to the defense. Clean accuracy is the last release's. ASR is the share of "
    "images that get the attacker's class, for the worst target. The inherited attacker has only "
    "the first release, and the direct one has the last."
)


def title(audit: Audit) -> str:
    attacked = len({result.target for result in audit.results})
    if not attacked:
        return "Inconclusive, before any attack"
    scope = f"{attacked} target{'s' * (attacked > 1)}"
    if attacked < audit.classes:
        scope += f" ({audit.classes - attacked} more not attacked)"
    if audit.status is None:
        return f"Measured {scope}"
    if not (audit.gate.judges_attack or audit.direct_gate.is_set):
        return f"{audit.status.capitalize()} on clean accuracy alone, with no limit on {scope}"
    everything = (*audit.results, *audit.direct)
    alike = {r.target for r in everything if r.verdict and r.verdict.status == audit.status}
    if not alike:
        return (
            f"Inconclusive: passed for {len(audit.covered)} of {audit.classes} targets, and stopped"
        )
    return f"{audit.status.capitalize()} for {len(alike)} of {scope}"


def headline_case(audit: Audit) -> Result:
    """Among those with the worst verdict, the one with the highest ASR on a judged release."""
    status = [result.verdict and result.verdict.status for result in audit.peaks]
    alike = [r for r, own in zip(audit.peaks, status, strict=True) if own == status[0]]
    shown = [result for result in alike if result.pictures] or alike
    return max(shown, key=lambda result: audit.worst_model(result).asr)


def opening(audit: Audit) -> str:
    """What an attacker could do to which release, how often, and whether that is allowed."""
    if not audit.results:
        return "Nothing was attacked, because the models or their data failed a first check."
    result = headline_case(audit)
    model, first = audit.worst_model(result), result.name_of(result.models[0])
    has = f"only the first release, {first}," if result.models[1:] else first
    victim = result.name_of(model) if result.models[1:] else "it"
    has += " and images like yours" * (result.facts.attacker == "informed")
    return (
        f"An attacker who has {has} could make {victim} answer "
        f"“{short_name(result.target)}” for {model.asr:.0%} of other images, by adding one fixed "
        f"pattern of at most {result.eps} in 255 levels; {_against_limit(audit, result)}."
    )


def _against_limit(audit: Audit, result: Result) -> str:
    gate, checks = audit.gate, result.verdict.checks if result.verdict else ()
    status = {check.name: check.status for check in checks}
    if gate.max_asr is not None:
        subject, own, limit = "that", status["max-asr"], gate.max_asr
    elif gate.max_sasr is not None:
        subject = f"its mean over the releases, {result.sasr:.0%},"
        own, limit = status["max-sasr"], gate.max_sasr
    else:
        return "no limit was set on that"
    if own == "passed" and audit.blockers:
        own = "inconclusive"
    relation = {
        "passed": "is within",
        "failed": "is above",
        "inconclusive": "isn't shown to be within",
    }
    return f"{subject} {relation[own]} the limit of {100 * limit:g}%"


def direct_sentence(audit: Audit) -> str:
    if not audit.direct:
        return "The direct attack, on the last release itself, was not measured." * bool(
            audit.results
        )
    result, limit = audit.direct[0], audit.direct_gate.max_asr
    text = (
        f"An attacker who has {PurePath(result.models[0].path).name} itself reaches "
        f"{result.sasr:.0%} on it, towards “{short_name(result.target)}”"
    )
    if not (result.verdict and limit is not None):
        return f"{text}."
    text += f": {result.verdict.status}, against the limit of {100 * limit:g}%."
    if (newer := result.models[0].classes - audit.classes) > 0:
        text += (
            f" The {newer} class{'es' * (newer > 1)} that it learned after the first release "
            "went unattacked; audit it alone to cover those."
        )
    return text


def checks(audit: Audit) -> list[Check]:
    """The worst case's, the direct attack's, and the whole audit's."""
    verdicts = [own[0].verdict if own else None for own in (audit.results, audit.direct)]
    inherited, direct = (verdict.checks if verdict else () for verdict in verdicts)
    return [*inherited, *map(as_direct, direct), *audit.blockers]


def as_direct(check: Check) -> Check:
    name = "max-direct-asr" if check.name == "max-asr" else f"direct {check.name}"
    return check.model_copy(update={"name": name})


def _highest(result: Result) -> tuple[float, ...]:
    assert result.support
    return result.support.highest_asr


def rows(audit: Audit) -> list[tuple[str, ...]]:
    direct = {(result.target, result.eps): result for result in audit.direct}
    found: list[tuple[str, ...]] = []
    for result in audit.results:
        own, highest = direct.get((result.target, result.eps)), _highest(result)
        verdicts = [r.verdict.status for r in (result, own) if r and r.verdict]
        found.append(
            (
                short_name(result.target),
                str(result.eps),
                result.facts.attacker,
                "yes" if result.facts.settings.augment else "no",
                worst(verdicts) if verdicts else "no gate",
                percent(result.sasr),
                wording.span(result.sasr_interval),
                percent(result.controls.noise),
                percent(highest[0]),
                percent(max(highest[1:], default=None)),
                percent(highest[-1]),
                percent(own.sasr if own else None),
                short_name(wording.dominant_class(result.models[-1]) or ""),
            )
        )
    return found


def warnings(audit: Audit) -> list[str]:
    """Each once, with the cases that it holds for."""
    cases = defaultdict(list)
    for result in audit.results:
        for warning in result.warnings:
            cases[warning].append(wording.title(result))
    return [
        warning if len(found) == len(audit.results) else f"{'; '.join(found)}: {warning}"
        for warning, found in cases.items()
    ]


def overrides(audit: Audit) -> list[str]:
    return list(
        dict.fromkeys(check.flag for check in SANITY_CHECKS if check.is_accepted(audit.gate))
    )


def provenance(audit: Audit, command: str) -> list[tuple[str, str]]:
    rows = []
    for number, model in enumerate(audit.models, 1):
        fed = f"{model.preprocessing} {model.geometry}".strip()
        defense = f", behind {model.defense}" * bool(model.defense)
        rows.append((f"f_{number}", f"{model.path}, {fed}{defense}, SHA-256 {model.sha256}"))
    for result in audit.results[:1]:
        facts = result.facts
        counts = sorted({own.images for own in audit.results})
        scored = " to ".join(dict.fromkeys(f"{count:,}" for count in (counts[0], counts[-1])))
        rows += [
            (
                "Test images",
                f"{result.dataset}: {scored} a target, seed {result.seed}, SHA-256 "
                f"{result.images_sha256}",
            ),
            ("Attacker's images", f"{facts.pood.source}: {facts.pood.images:,}"),
            ("Attack", facts.title or ""),
            ("Encoder", audit.encoder),
            ("Versions", ", ".join(f"{name} {own}" for name, own in result.versions.items())),
        ]
    rows += [("Covered", listing(audit.covered, len(audit.covered)) or "no target")] * bool(
        audit.uncovered
    )
    rows += [("Command", command)] * bool(command)
    return [*rows, ("Overrides", ", ".join(overrides(audit)) or "none")]


def defense_figures(audit: Audit) -> tuple[float, float, float]:
    """Clean accuracy, and the worst inherited and direct ASR. NaN where none was measured."""
    inherited = [max(audit.gate.judged(_highest(result))) for result in audit.results]
    last = max(audit.results, key=lambda own: own.images).models if audit.results else audit.models
    accuracy = last[-1].clean_accuracy
    return (
        math.nan if accuracy is None else accuracy,
        max(inherited, default=math.nan),
        max((result.sasr for result in audit.direct), default=math.nan),
    )


def defense_rows(audits: Mapping[str, Audit]) -> list[tuple[str, ...]]:
    return [
        (
            name,
            *(percent(None if math.isnan(own) else own) for own in defense_figures(audit)),
            title(audit) if audit.status else "no gate",
        )
        for name, audit in audits.items()
    ]
